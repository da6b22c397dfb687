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
TILEWAVE_HOST_DEVICE constexpr std::size_t shared_bytes(bool loads_bias) {
  return sizeof(Shared<C>) + (loads_bias && C::kBiasStages > 0 ? sizeof(BiasTiles<C>) : 0);
}

bool can_load_tiles_of(const TensorView& mask, const Shape& shape) {
  return element_bytes(mask.dtype) == 2 && mask.sizes[2] == shape.q_len &&
         mask.sizes[3] == shape.kv_len && shape.kv_len % 8 == 0 && is_addressable(mask);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_forward_kernel(const __grid_constant__ Params<C> params) {
  static_assert(shared_bytes<C>(/*loads_bias=*/true) <= kMaxSharedBytes);
  auto& shared = shared_memory<Shared<C>>();
  if (threadIdx.x == 0) {
    prefetch(params.q);
    prefetch(params.k);
    prefetch(params.v);
    shared.q_pipe.init(1, 4 * C::kWarpgroups);
    shared.k_pipe.init(1, 4 * C::kWarpgroups);
    shared.v_pipe.init(1, 4 * C::kWarpgroups);
    if constexpr (C::kBiasStages > 0) shared.bias_pipe.init(1, 4 * C::kWarpgroups);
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
    const auto& mask = call.options.mask;
    const bool loads_bias = C::kBiasStages > 0 && mask && can_load_tiles_of(*mask, shape);
    Params<C> params{
        .q = map_of<C::kSpans>(job, call.q, C::kQueries),
        .k = map_of<C::kSpans>(job, call.k, C::kKeys),
        .v = map_of<C::kSpans>(job, call.v, C::kKeys),
        .bias = {},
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
        .loads_bias = loads_bias,
        .dropout = DropoutParams::of(call.options.dropout, job.request, call.dropout_state),
        .sequences = job.sequences(plan.packing.by_query),
        .softcap = Softcap::of(job),
        .sinks = call.options.sinks,
        .alibi = AlibiBias::of(job)};
    if constexpr (C::kBiasStages > 0) {
      if (loads_bias) params.bias = make_tensor_map(*mask, C::kQueries);
    }
    const Grid grid{
        .blocks = C::kBlocks * std::min(job.sm_count / C::kBlocks, params.schedule.items()),
        .threads = C::kThreads,
        .shared_bytes = shared_bytes<C>(loads_bias),
        .cluster_blocks = C::kBlocks};
    launch(attention_forward_kernel<C>, grid, job.stream, params);
  });
}

}  // namespace tilewave::attention
