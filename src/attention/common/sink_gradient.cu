// The gradient of the sinks. A sink's weight is exp(sink - lse) and it has no value, so each of its
// rows adds -weight * delta. One block sums a head's rows, in the same order on every run.
#include <cmath>
#include <cstdint>

#include "attention/kernels.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kThreads = 1024;

struct Params {
  const float* sinks;
  const float* lse;
  const float* factors;  // Null if all are 0.
  float sign;
  bool are_weighted;
  float* grad_sinks;
  int heads;
  unsigned q_len;
  std::int64_t rows;  // To a head, over the batch.
};

__device__ __forceinline__ double warp_sum(double value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

__global__ void __launch_bounds__(kThreads) attention_sink_gradient_kernel(Params params) {
  wait_for_previous_kernel();
  const int head = static_cast<int>(blockIdx.x);
  const float sink = params.sinks[head];
  double sum = 0;
#pragma unroll 4
  for (std::int64_t row = threadIdx.x; row < params.rows; row += kThreads) {
    const std::int64_t index =
        row + (((row / params.q_len * (params.heads - 1)) + head) * params.q_len);
    const float lse = params.lse[index];
    const float term = (params.are_weighted ? 1 : expf(sink - lse)) * params.factors[index];
    sum += lse == -INFINITY ? 0 : term;
  }

  __shared__ double of_warps[kThreads / 32];
  of_warps[warp_index()] = warp_sum(sum);
  __syncthreads();
  sum = warp_sum(of_warps[lane_index()]);
  if (threadIdx.x == 0) params.grad_sinks[head] = params.sign * static_cast<float>(sum);
}

}  // namespace

void launch_sink_gradient(const Launch& job, const AttentionBackward& call, SinkTerms terms) {
  const float* delta = terms.values;
  const Shape& shape = job.request.shape;
  if (call.grad_sinks == nullptr || shape.heads == 0) return;
  const float* factors = delta != nullptr ? delta : call.grad_lse;
  launch(attention_sink_gradient_kernel, {.blocks = shape.heads, .threads = kThreads}, job.stream,
         Params{.sinks = call.options.sinks,
                .lse = call.lse,
                .factors = factors,
                .sign = delta != nullptr ? -1.0F : 1.0F,
                .are_weighted = terms.are_weighted,
                .grad_sinks = call.grad_sinks,
                .heads = shape.heads,
                .q_len = static_cast<unsigned>(shape.q_len),
                .rows = factors != nullptr ? std::int64_t{shape.batch} * shape.q_len : 0});
}

}  // namespace tilewave::attention
