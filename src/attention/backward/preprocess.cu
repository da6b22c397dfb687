// The backward pass's preprocess: writes delta (unless the main kernel computes it), any missing
// shifts of row_shifts.cuh, and the zeros that the main kernel adds to. It is bound by memory
// bandwidth.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/backward/row_shifts.cuh"
#include "attention/backward/score_squares.cuh"
#include "attention/common/dispatch.cuh"
#include "attention/common/rows.cuh"
#include "attention/kernels.h"
#include "attention/plan/tuning.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

template <class T>
struct Params {
  Rows<T> out, grad_out;
  const float* lse;
  float* delta;
  RowShifts<T> shifts;
  bool has_shifts;  // From the forward pass.
  ScoreSquares<T> squares;
  int strips;
  float4* zeros;
  std::int64_t zero_count;
  std::int64_t zeros_per_block;
  const float* grad_lse;
  const float* sinks;
};

template <class T>
struct Eight {
  T values[8];
};

template <class T>
__device__ __forceinline__ Eight<T> read_eight(const T* first) {
  const uint4 bits = __ldcg(reinterpret_cast<const uint4*>(first));
  Eight<T> eight;
  memcpy(static_cast<void*>(&eight), &bits, sizeof(bits));
  return eight;
}

// A warp takes a strip of 16 rows. Eight lanes share a row, and have four rows in flight. Returns
// whether the strip needs shifts.
template <class T>
__device__ __forceinline__ bool write_delta(const Params<T>& params, TileOrigin strip) {
  const int lane = lane_index();
  const auto row = [&](int i) {
    const int index = smaller(strip.row + (4 * i) + (lane / 8), params.out.length - 1);
    return TileOrigin{strip.batch, strip.head, index};  // Rows past the end repeat the last one.
  };
  const std::int64_t own = params.out.flat_index(row(lane % 4));
  const float lse = __ldcg(params.lse + own);
  float sums[4] = {};
  for (int column = lane % 8 * 8; column < params.out.columns; column += 64) {
    Eight<T> out[4];
    Eight<T> grad_out[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[i] = read_eight<T>(params.out.at(row(i)) + column);
      grad_out[i] = read_eight<T>(params.grad_out.at(row(i)) + column);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        sums[i] += static_cast<float>(out[i].values[j]) * static_cast<float>(grad_out[i].values[j]);
      }
    }
  }
  const bool has_grad_lse = params.grad_lse != nullptr && lse != -INFINITY;
  const float grad_lse = has_grad_lse ? __ldcg(params.grad_lse + own) : 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if (lane % 8 == i) params.delta[own] = sums[i] - grad_lse;
  }
  return __any_sync(kAllLanes, RowShifts<T>::needed(lse)) != 0;
}

template <class T>
__device__ __forceinline__ void write_shifts(const Params<T>& params, TileOrigin strip) {
  // Another forward pass may have summed the same scores in another order.
  constexpr float kSlack = 0x1p-18F;
  const OnlineSoftmax softmax = params.squares.totals_of(strip);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = softmax.total(half);
    const TileOrigin row{strip.batch, strip.head, strip.row + fragment_row(lane_index(), half)};
    if (row.row >= params.out.length) continue;
    const RowEnd end = total.end(sink_of(params.sinks, row.head))
                           .within(__ldcg(params.lse + params.out.flat_index(row)), kSlack);
    params.shifts[row] = RowShift::of(total.largest, /*is_logit=*/true, end);
  }
}

// Without delta, four lanes look at the `lse` of each strip, so a warp takes eight.
template <class T>
__device__ __forceinline__ void find_shifts(const Params<T>& params, int first_strip) {
  const int strip = first_strip + (lane_index() / 4);
  TileOrigin row = params.out.strip_origin(smaller(strip, params.strips - 1));
  const int first_row = row.row + (lane_index() % 4);
  bool is_needed = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    row.row = smaller(first_row + (4 * i), params.out.length - 1);
    is_needed |= RowShifts<T>::needed(__ldcg(params.lse + params.out.flat_index(row)));
  }
  unsigned lanes = __ballot_sync(kAllLanes, is_needed && strip < params.strips);
  for (int next = first_strip; lanes != 0; lanes >>= 4, ++next) {
    if (lanes % 16 != 0) write_shifts(params, params.out.strip_origin(next));
  }
}

template <class T, bool kWritesDelta>
__global__ void __launch_bounds__(kThreads, kWritesDelta ? 8 : 6)
    attention_backward_prepare_kernel(const __grid_constant__ Params<T> params) {
  wait_for_previous_kernel();
  // Going backwards leaves in L2 what the main kernel starts on.
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);

  const int strip = (block * kWarps) + warp_index();
  if constexpr (!kWritesDelta) {
    if (!params.has_shifts) find_shifts(params, 8 * strip);
  } else if (strip < params.strips) {
    const TileOrigin origin = params.out.strip_origin(strip);
    if (write_delta(params, origin) && !params.has_shifts) write_shifts(params, origin);
  }

  const std::int64_t first = block * params.zeros_per_block;
  const std::int64_t end = min(first + params.zeros_per_block, params.zero_count);
  for (std::int64_t i = first + threadIdx.x; i < end; i += kThreads) params.zeros[i] = {};
}

}  // namespace

void launch_backward_preprocess(const Launch& job, const AttentionBackward& call,
                                const BackwardPlan& plan) {
  with_element_type(call.q.dtype, [&]<class T>() {
    constexpr int kMostZerosPerBlock = 64 * kThreads;
    const int strips = strip_count(call.out);
    const auto zero_count = static_cast<std::int64_t>(plan.zeroed_bytes / sizeof(float4));
    const bool writes_delta = kBackwardTunings.at(plan.tuning).dq_mode != DqMode::kWhole;
    const bool has_shifts = call.lse_parts != nullptr;
    const int blocks = std::max(ceil_div(strips, writes_delta ? kWarps : 8 * kWarps),
                                static_cast<int>(ceil_div(zero_count, kMostZerosPerBlock)));
    launch(writes_delta ? attention_backward_prepare_kernel<T, true>
                        : attention_backward_prepare_kernel<T, false>,
           {.blocks = blocks, .threads = kThreads}, job.stream,
           Params<T>{.out = Rows<T>::of(call.out),
                     .grad_out = Rows<T>::of(call.grad_out),
                     .lse = call.lse,
                     .delta = job.at<float>(plan.delta),
                     .shifts = RowShifts<T>::of(job, call, plan),
                     .has_shifts = has_shifts,
                     .squares = ScoreSquares<T>::of(job, call, plan),
                     .strips = strips,
                     .zeros = reinterpret_cast<float4*>(job.workspace),
                     .zero_count = zero_count,
                     .zeros_per_block = ceil_div(ceil_div(zero_count, blocks), 32) * 32,
                     .grad_lse = call.grad_lse,
                     .sinks = call.options.sinks});
  });
}

}  // namespace tilewave::attention
