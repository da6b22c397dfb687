// The backward pass's preprocess: writes delta (unless the main kernel computes it), each RowShift
// (unless the forward pass has) and the zeros that the main kernel adds to. It is bound by memory
// bandwidth.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/backward/checked_parts.cuh"
#include "attention/backward/score_squares.cuh"
#include "attention/backward/silent_strips.cuh"
#include "attention/common/dispatch.cuh"
#include "attention/common/row_shift.cuh"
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
  float* delta;  // Null if the main kernel computes it.
  RowShift* shifts;
  bool has_shifts;        // Then `lse` may be null.
  const RowShift* parts;  // The call's, which may be null.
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

// A warp takes a strip of 16 rows. Eight lanes share a row, and have four rows in flight.
template <class T>
__device__ __forceinline__ void write_delta(const Params<T>& params, TileOrigin strip) {
  const int lane = lane_index();
  const auto row = [&](int i) {
    const int index = smaller(strip.row + (4 * i) + (lane / 8), params.out.length - 1);
    return TileOrigin{strip.batch, strip.head, index};  // Rows past the end repeat the last one.
  };
  const std::int64_t own = params.out.flat_index(row(lane % 4));
  float sums[4] = {};
  bool has_gradient = false;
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
        const auto gradient = static_cast<float>(grad_out[i].values[j]);
        sums[i] += static_cast<float>(out[i].values[j]) * gradient;
        has_gradient |= gradient != 0;
      }
    }
  }
  const bool has_grad_lse =
      params.grad_lse != nullptr &&
      __ldcg(params.has_shifts ? &params.shifts[own].largest : params.lse + own) != -INFINITY;
  const float grad_lse = has_grad_lse ? __ldcg(params.grad_lse + own) : 0;
  has_gradient |= grad_lse != 0 || sums[0] + sums[1] + sums[2] + sums[3] != 0;
  const bool is_silent = __any_sync(kAllLanes, has_gradient) == 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if (lane % 8 == i) params.delta[own] = marked_delta(sums[i] - grad_lse, is_silent);
  }
}

// The slow path, for the rows of a strip whose bits are set.
template <class T>
__device__ __forceinline__ void sum_again(const Params<T>& params, TileOrigin strip,
                                          unsigned rows) {
  const OnlineSoftmax softmax = params.squares.totals_of(strip);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const RowTotal total = softmax.total(half);
    const TileOrigin row{strip.batch, strip.head, strip.row + fragment_row(lane_index(), half)};
    if (row.row >= params.out.length || ((rows >> (row.row - strip.row)) & 1) == 0) continue;
    // The forward pass rounded in its own way, so a gap of up to two ulps is ignored. Where float32
    // logits are 2 or more apart, one rounding too many would erase a row, so the slack is the most
    // that eight roundings can add up to.
    const float lse = __ldcg(params.lse + params.out.flat_index(row));
    const float slack = fabsf(lse) < 0x1p24F ? 0x1.8p-23F : 0x1p-21F;
    const RowEnd end = total.end(sink_of(params.sinks, row.head)).within(lse, slack);
    params.shifts[params.out.flat_index(row)] =
        RowShift::of<T>(total.largest, /*is_logit=*/true, end);
  }
}

template <class T>
__device__ __forceinline__ void write_shifts(const Params<T>& params, TileOrigin strip) {
  TileOrigin row = strip;
  row.row = smaller(strip.row + (lane_index() % 16), params.out.length - 1);
  const std::int64_t index = params.out.flat_index(row);
  const float lse = __ldcg(params.lse + index);
  const bool is_huge = RowShift::is_huge<T>(lse);
  bool is_known = !is_huge;
  RowShift shift = RowShift::ordinary(lse);
  if (params.parts != nullptr && __any_sync(kAllLanes, is_huge) != 0) {
    if (is_huge) shift = RowShift::read(params.parts + index);
    const std::int64_t head = index - row.row;
    const CheckedParts<T> parts{params.squares, params.lse + head, params.parts + head};
    is_known |= parts.serve(strip, row.row);
  }
  if (is_known) params.shifts[index] = shift;
  const unsigned unknown = __ballot_sync(kAllLanes, !is_known);
  if (unknown != 0) sum_again(params, strip, unknown);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8)
    attention_backward_prepare_kernel(const __grid_constant__ Params<T> params) {
  wait_for_previous_kernel();
  // Going backwards leaves in L2 what the main kernel starts on.
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);

  const int strip = (block * kWarps) + warp_index();
  if (strip < params.strips) {
    const TileOrigin origin = params.out.strip_origin(strip);
    if (params.delta != nullptr) write_delta(params, origin);
    if (!params.has_shifts) write_shifts(params, origin);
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
    const bool writes_delta = kBackwardTunings.at(plan.tuning).dq_mode != DqMode::kWhole;
    const bool has_shifts = job.request.has_lse_parts;
    const int strips = writes_delta || !has_shifts ? strip_count(call.out) : 0;
    const auto zero_count = static_cast<std::int64_t>(plan.zeroed_bytes / sizeof(float4));
    const int blocks = std::max(ceil_div(strips, kWarps),
                                static_cast<int>(ceil_div(zero_count, kMostZerosPerBlock)));
    launch(attention_backward_prepare_kernel<T>, {.blocks = blocks, .threads = kThreads},
           job.stream,
           Params<T>{.out = Rows<T>::of(call.out),
                     .grad_out = Rows<T>::of(call.grad_out),
                     .lse = call.lse,
                     .delta = writes_delta ? job.at<float>(plan.delta) : nullptr,
                     .shifts = shifts_of(job, call, plan),
                     .has_shifts = has_shifts,
                     .parts = reinterpret_cast<const RowShift*>(call.lse_parts),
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
