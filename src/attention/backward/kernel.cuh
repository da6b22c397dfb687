// The backward pass's main kernel and its launch. narrow.cu and wide.cu each supply a `Consumer`.
#pragma once

#include <algorithm>
#include <cmath>

#include "attention/backward/config.cuh"
#include "attention/backward/dq_writer.cuh"
#include "attention/backward/producer.cuh"
#include "attention/common/softmax.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention::backward {

// A `Consumer` is one warpgroup, as seen by one of its threads. It releases V by an item's last
// step. With `kDelaysDq` it also releases K, in the step after that or in flush(). In a pair of
// blocks it has close_mailboxes(): see block_pair.cuh.
template <class C, class Consumer>
__device__ __forceinline__ void consume(const Params<C>& params,
                                        Shared<C, typename Consumer::Scratch>& shared, int warp) {
  Stages<C> stage;
  DropoutPattern dropout;
  if (C::kDropout && params.dropout.is_on()) dropout = DropoutPattern(params.dropout);
  Consumer consumer(params, shared, dropout, warp);
  while (true) {
    const Item<C> item = receive_item(shared, stage.k);
    if constexpr (Consumer::kDelaysDq) {
      if (must_flush(item)) consumer.flush();
    }
    if (item.keys.row < 0) break;
    consumer.begin(stage, item.steps > 0);
    const HeldItem<C> held{item.keys, shared.item[stage.k.index].span};
    int left = item.steps;
    if constexpr (C::kInterleaves) {
      if (left > 0) {
        consumer.first_step(stage, held, --left == 0);
        stage.next_step();
      }
    }
#pragma unroll 1
    for (; left > 0; --left) {
      consumer.step(stage, held, left == 1);
      stage.next_step();
    }
    if constexpr (C::kInterleaves) {
      if (item.steps > 0) consumer.drain(stage);
    }
    const typename C::Span span = held.span;
    shared.k_pipe.release(stage.k, !(Consumer::kDelaysDq || C::kInterleaves) || item.steps == 0);
    stage.k.advance();
    if (item.steps > 0) stage.v.advance();
    consumer.epilogue({item.keys, span}, C::kDropout ? params.dropout.kept_scale : 1);
    __syncwarp();
  }
  if constexpr (C::kBlocks > 1) consumer.close_mailboxes();
}

template <class C, class Consumer>
__global__ void __launch_bounds__(kThreads, 1)
    attention_backward_kernel(const __grid_constant__ Params<C> params) {
  auto& shared = shared_memory<Shared<C, typename Consumer::Scratch>>();
  static_assert(sizeof(shared) <= kMaxSharedBytes);
  if (threadIdx.x == 0) {
    prefetch(params.q);
    prefetch(params.k);
    prefetch(params.v);
    prefetch(params.grad_out);
    shared.k_pipe.init(1, kConsumerWarps + (C::kHasDqWriters || C::kHasAllKeys ? 2 : 0));
    shared.v_pipe.init(1, kConsumerWarps);
    shared.q_pipe.init(C::kHasAllKeys ? 4 : 2, kConsumerWarps);
    shared.grad_out_pipe.init(C::kHasAllKeys ? 2 : 1, kConsumerWarps);
    shared.ds_written.init(C::kHasDqWriters ? 2 : kConsumerWarps);
    if constexpr (C::kHasDqWriters) {
      for (auto& handover : shared.handover) handover.init(4, 1);
      shared.release_pipe.init(2, 1);
    }
    shared.mail.init();
  }
  start_together<C::kBlocks>();
  wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<40>();
    if (warp == 0) {
      produce(params, shared);
    } else if (warp == 1) {
      if constexpr (C::kHasDqWriters && C::kOrderedDq) release_semaphores(params, shared);
    } else if constexpr (C::kHasAllKeys) {
      find_delta(params, shared, 32 * (warp - 2));
    } else if constexpr (C::kHasDqWriters) {
      DqWriter<C>(params, shared, warp - 2).run();
    }
  } else {
    grow_registers<232>();
    consume<C, Consumer>(params, shared, warp - 4);
  }
}

template <class C, class Consumer>
void launch_main(const Launch& job, const AttentionBackward& call, const BackwardPlan& plan) {
  using T = typename C::T;
  const bool scale_first = is_extreme(std::abs(job.logit_scale()));
  const float factor = scale_first ? 1 : job.logit_scale();
  const auto sums = [&](const TensorView& gradient, Region region) {
    return Sums::of(gradient, job.at<float4>(region), job.request.segments);
  };
  Params<C> params{.q = map_of<C::kSpans>(job, call.q, C::kQueries),
                   .k = map_of<C::kSpans>(job, call.k, C::kKeys),
                   .v = map_of<C::kSpans>(job, call.v, C::kKeys),
                   .grad_out = map_of<C::kSpans>(job, call.grad_out, C::kQueries),
                   .out = {},
                   .grad_lse = call.grad_lse,
                   .delta = job.at<float>(plan.delta),
                   .shifts = shifts_of(job, call, plan),
                   .grad_q = Rows<T>::of(call.grad_q),
                   .grad_k = Rows<T>::of(call.grad_k),
                   .grad_v = Rows<T>::of(call.grad_v),
                   .q_sums = sums(call.grad_q, C::kRelays ? plan.relayed_sums : plan.q_sums),
                   .k_sums = sums(call.grad_k, plan.k_sums),
                   .v_sums = sums(call.grad_v, plan.v_sums),
                   .tickets = job.at<unsigned>(plan.counter),
                   .semaphores = job.at<int>(plan.semaphores),
                   .overflows = job.at<float>(plan.overflows),
                   .shape = job.request.shape,
                   .schedule = plan.schedule,
                   .stagger = plan.stagger,
                   .heads_per_item = plan.heads_per_item,
                   .walk = plan.walk,
                   .owns_keys = plan.k_sums.bytes == 0,
                   .scale = job.scale,
                   .logit_scale = job.logit_scale(),
                   .scale_first = scale_first,
                   .factor_log2 = factor * kLog2e,
                   .inverse_factor = 1 / factor,
                   .hidden_score = factor < 0 ? INFINITY : -INFINITY,
                   .mask = DenseMask::of(job, plan.mask),
                   .mask_gradient = MaskGradient::of(job, call, plan.mask_gradient),
                   .dropout = DropoutParams::of(call.options.dropout, job.request),
                   .sequences = job.sequences(plan.packing.by_key),
                   .softcap = Softcap::of(job),
                   .alibi = AlibiBias::of(job)};
  if constexpr (C::kHasAllKeys) params.out = make_tensor_map(call.out, C::kQueries);
  const Grid grid{.blocks = C::kBlocks * std::min(job.sm_count / C::kBlocks, plan.schedule.items()),
                  .threads = kThreads,
                  .shared_bytes = sizeof(Shared<C, typename Consumer::Scratch>),
                  .cluster_blocks = C::kBlocks};
  launch(attention_backward_kernel<C, Consumer>, grid, job.stream, params);
}

}  // namespace tilewave::attention::backward
