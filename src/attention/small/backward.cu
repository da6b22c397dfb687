// The backward pass over small windows: see scores.cuh. A tile has all of a row's keys, so the
// softmax is simply taken again, and delta is rowsum(P * dP). Neither O nor lse is read.
#include <cmath>
#include <type_traits>

#include "attention/common/dispatch.cuh"
#include "attention/common/rows.cuh"
#include "attention/mask/gradient.cuh"
#include "attention/small/scores.cuh"

namespace tilewave::attention {
namespace {

using namespace small;

template <class T>
struct Params {
  Inputs<4> inputs;
  Rows<T> grad_q, grad_k, grad_v;
  MaskGradient mask_gradient;
};

template <class T>
struct Shared {
  Tile<T> p, ds;
  Stages<T, 4> stages;
};

// From the logits in `p` and dP in `ds`, which is the one product in flight, to P and dS.
__device__ __forceinline__ void differentiate(Scores& p, Scores& ds) {
  OnlineSoftmax softmax;
  softmax.weigh</*kAlwaysSubtract=*/true>(p);
  scale_rows(p, softmax.total(0).inverse_sum(), softmax.total(1).inverse_sum());
  wait_for_products<0>(ds);
  float delta[2] = {};
#pragma unroll
  for (int i = 0; i < p.kSize; ++i) delta[fragment_half(i)] += p[i] * ds[i];
  for (float& sum : delta) {
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
  }
#pragma unroll
  for (int i = 0; i < p.kSize; ++i) ds[i] = p[i] * (ds[i] - delta[fragment_half(i)]);
}

// Divides the block's dS by a power of two until float16 holds it, and returns that power.
__device__ __forceinline__ float fit_float16(Scores& ds) {
  constexpr float kStep = 16;
  float largest = 0;
#pragma unroll
  for (int i = 0; i < ds.kSize; ++i) largest = fmaxf(largest, fabsf(ds[i]));
  float divisor = 1;
  while (named_barrier_any<kWarpgroupThreads>(1, isfinite(largest) && largest > 65504 * divisor)) {
    divisor *= kStep;
    scale_rows(ds, 1 / kStep, 1 / kStep);
  }
  return divisor;
}

template <class T>
__global__ void __launch_bounds__(kWarpgroupThreads, SmallPlan::kBackwardBlocksPerSm)
    attention_small_backward_kernel(const __grid_constant__ Params<T> params) {
  auto& shared = shared_memory<Shared<T>>();
  const auto& inputs = params.inputs;
  Scores ds;
  Scores grad_bias{};
  const auto start_dp = [&](const auto& tiles) {
    multiply(ds, rows_of(tiles[3]), rows_of(tiles[2]));
  };
  const auto finish = [&](const auto& tiles, Scores& p, const Corner& corner) {
    differentiate(p, ds);
#pragma unroll
    for (int i = 0; i < ds.kSize; ++i) grad_bias[i] += ds[i];
    float factor = inputs.scale;
    if constexpr (std::is_same_v<T, __half>) factor *= fit_float16(ds);
    write_rows(shared.p, corner.query, 0, pack<T>(p));
    write_rows(shared.ds, corner.query, 0, pack<T>(ds));
    publish_shared_writes();
    __syncthreads();

    Scores grad_q;
    Scores grad_k;
    Scores grad_v;
    multiply(grad_q, rows_of(shared.ds), columns_of(tiles[1]));
    multiply(grad_k, columns_of(shared.ds), columns_of(tiles[0]));
    multiply(grad_v, columns_of(shared.p), columns_of(tiles[3]));
    const TileOrigin strip{corner.batch, corner.head, corner.query};
    wait_for_products<2>(grad_q);
    scale_rows(grad_q, factor, factor);
    params.grad_q.store(strip, 0, pack<T>(grad_q));
    wait_for_products<1>(grad_k);
    scale_rows(grad_k, factor, factor);
    params.grad_k.store(strip, 0, pack<T>(grad_k));
    wait_for_products<0>(grad_v);
    params.grad_v.store(strip, 0, pack<T>(grad_v));

    const bool is_last = corner.batch + inputs.splits >= inputs.shape.batch;
    if (is_last || params.mask_gradient.strides.batch != 0) {
      params.mask_gradient.template add<Down::kQueries>(grad_bias, inputs.shape, corner);
      grad_bias = {};
    }
  };
  for_each_window<1>(inputs, shared.stages, start_dp, finish);
}

}  // namespace

void launch_backward(const Launch& job, const AttentionBackward& call, const SmallPlan& plan) {
  with_element_type(call.q.dtype, [&]<class T>() {
    const Params<T> params{
        .inputs = Inputs<4>::of(job, plan, call.q, call.k, call.v, call.grad_out),
        .grad_q = Rows<T>::of(call.grad_q),
        .grad_k = Rows<T>::of(call.grad_k),
        .grad_v = Rows<T>::of(call.grad_v),
        .mask_gradient = MaskGradient::of(job, call, plan.mask_gradient)};
    launch(attention_small_backward_kernel<T>, params.inputs.grid(sizeof(Shared<T>)), job.stream,
           params);
  });
}

}  // namespace tilewave::attention
