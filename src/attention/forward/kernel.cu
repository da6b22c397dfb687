// The kernel of the forward pass and its launch; config.cuh describes it.
#include <algorithm>

#include "attention/common/dispatch.cuh"
#include "attention/common/softmax.cuh"
#include "attention/forward/config.cuh"
#include "attention/forward/consumer.cuh"
#include "attention/forward/producer.cuh"
#include "attention/kernels.h"
#include "runtime/ticket_counter.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace forward;

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_forward_kernel(const __grid_constant__ Params<C> params) {
  static_assert(sizeof(Shared<C>) <= kMaxSharedBytes);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    prefetch(params.q);
    prefetch(params.k);
    prefetch(params.v);
    shared.q_pipe.init(1, 4 * C::kWarpgroups);
    shared.k_pipe.init(1, 4 * C::kWarpgroups);
    shared.v_pipe.init(1, 4 * C::kWarpgroups);
    shared.mail.init();
  }
  start_together<C::kBlocks>();
  wait_for_previous_kernel();

  const int warp = warp_index();
  if (warp < 4) {
    shrink_registers<C::kProducerRegisters>();
    if (warp == 0) produce<C>(params, shared);
  } else {
    grow_registers<C::kConsumerRegisters>();
    Consumer<C>(params, shared, warp - 4).run();
  }
  end_together<C::kBlocks>();
}

}  // namespace

void launch_forward(const Launch& job, const AttentionForward& call, const ForwardPlan& plan) {
  const Shape& shape = job.request.shape;
  const bool scale_first = is_extreme(job.logit_scale()) || job.request.alibi;
  const float factor = scale_first ? 1 : job.logit_scale();
  // With packed sequences, blocks stop at a ticket that the host cannot know, so the counter does
  // not wrap to 0 and cannot be the stream's.
  auto* const own_counter = job.at<unsigned>(plan.counter);
  launch_packing(job, plan.packing, own_counter);
  with_kernel<kForwardTunings.size()>(call.q.dtype, plan.tuning, [&]<class T, int kIndex>() {
    using C = Config<T, kIndex>;
    const Params<C> params{
        .q = map_of<C::kSpans>(job, call.q, C::kQueries),
        .k = map_of<C::kSpans>(job, call.k, C::kKeys),
        .v = map_of<C::kSpans>(job, call.v, C::kKeys),
        .out = Rows<T>::of(call.out),
        .lse = call.lse,
        .shifts = reinterpret_cast<RowShift*>(call.lse_parts),
        .tickets =
            job.request.is_packed() ? own_counter : zeroed_ticket_counter(job.stream, own_counter),
        .shape = shape,
        .schedule = plan.schedule,
        .scale = job.logit_scale(),
        .scale_first = scale_first,
        .factor = factor,
        .factor_log2 = factor * kLog2e,
        .mask = DenseMask::of(job, plan.mask),
        .dropout = DropoutParams::of(call.options.dropout, job.request, call.dropout_state),
        .sequences = job.sequences(plan.packing.by_query),
        .softcap = Softcap::of(job),
        .sinks = call.options.sinks,
        .alibi = AlibiBias::of(job)};
    const Grid grid{
        .blocks = C::kBlocks * std::min(job.sm_count / C::kBlocks, params.schedule.items()),
        .threads = C::kThreads,
        .shared_bytes = sizeof(Shared<C>),
        .cluster_blocks = C::kBlocks};
    launch(attention_forward_kernel<C>, grid, job.stream, params);
  });
}

}  // namespace tilewave::attention
