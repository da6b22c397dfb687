// Splits a float32 input as split.cuh says. It is bound by memory bandwidth.
#include <array>
#include <cmath>
#include <cstdint>

#include "attention/common/row_ranges.cuh"
#include "attention/common/rows.cuh"
#include "attention/float32/split.cuh"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;

constexpr int kWarps = 4;

struct Params {
  Rows<float> source, out;
  Rows<__half> high;
  RowFloats units, delta;
  Strips strips;
  const float* lse;
  const float* grad_lse;
};

// A lane takes four columns of a row, and gets zeros past its end.
__device__ __forceinline__ float4 read_four(const Rows<float>& rows, TileOrigin row) {
  const int column = 4 * lane_index();
  if (column >= rows.columns || row.row >= rows.length) return {};
  return __ldcg(reinterpret_cast<const float4*>(rows.at(row) + column));
}

__device__ __forceinline__ void split_row(const Params& params, TileOrigin row, RowRange range,
                                          float4 four) {
  const float largest =
      fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
  const Unit unit = Unit::of(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
  if (lane_index() == 0) *params.units.at(padded(row, range)) = unit.value;

  const int column = 4 * lane_index();
  const int head_dim = params.high.columns;
  if (column >= head_dim || row.row >= range.end) return;
  const auto first = SplitPair::of(four.x * unit.inverse, four.y * unit.inverse);
  const auto second = SplitPair::of(four.z * unit.inverse, four.w * unit.inverse);
  __half* target = params.high.at(row) + column;
  *reinterpret_cast<uint2*>(target) = {first.high, second.high};
  *reinterpret_cast<uint2*>(target + head_dim) = {first.low, second.low};
}

__device__ __forceinline__ void write_delta(const Params& params, TileOrigin row, RowRange range,
                                            float4 four) {
  const float4 out = read_four(within(params.out, range), row);
  float sum = (four.x * out.x) + (four.y * out.y) + (four.z * out.z) + (four.w * out.w);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  if (lane_index() != 0) return;
  if (params.grad_lse != nullptr && row.row < range.end) {
    const std::int64_t index = params.out.flat_index(row);
    if (params.lse[index] != -INFINITY) sum -= params.grad_lse[index];
  }
  *params.delta.at(padded(row, range)) = sum;
}

// A warp takes a strip of 16 rows, four at a time.
__global__ void __launch_bounds__(32 * kWarps) attention_float32_split_kernel(Params params) {
  wait_for_previous_kernel();
  const int index = (static_cast<int>(blockIdx.x) * kWarps) + warp_index();
  if (index >= params.strips.count) return;
  const auto [strip, range] = params.strips[index];
  if (strip.row >= range.end) return;
#pragma unroll 1
  for (int first = strip.row; first < strip.row + 16; first += 4) {
    float4 fours[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fours[i] = read_four(within(params.source, range), {strip.batch, strip.head, first + i});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const TileOrigin row{strip.batch, strip.head, first + i};
      split_row(params, row, range, fours[i]);
      if (params.delta.data != nullptr) write_delta(params, row, range, fours[i]);
    }
  }
}

}  // namespace

SplitRows launch_float32_split(const Launch& job, const Float32Plan& plan, const TensorView& source,
                               Tokens tokens, const Float32Plan::Split& split,
                               const TensorView& lender, const Deltas& deltas) {
  const auto [batch, heads, length, columns] = source.sizes;
  const bool borrows = split.halves.bytes == 0;
  const std::array strides =
      borrows ? lender.strides
              : std::array<std::int64_t, 4>{heads * length * columns, length * columns, columns, 1};
  const auto half_at = [&](std::int64_t column) {
    return TensorView{
        .data = static_cast<__half*>(borrows ? lender.data : job.at<void>(split.halves)) + column,
        .dtype = DType::kFloat16,
        .sizes = source.sizes,
        .strides = {2 * strides[0], 2 * strides[1], 2 * strides[2], 1}};
  };
  const SplitRows result{.high = half_at(0),
                         .low = half_at(columns),
                         .units = RowFloats::of(job, split.units, source)};
  const Strips strips = Strips::of(job, plan.packing, source, tokens == Tokens::kKeys);
  launch(attention_float32_split_kernel,
         {.blocks = ceil_div(strips.count, kWarps), .threads = 32 * kWarps}, job.stream,
         Params{.source = Rows<float>::of(source),
                .out = Rows<float>::of(deltas.out),
                .high = Rows<__half>::of(result.high),
                .units = result.units,
                .delta = deltas.values,
                .strips = strips,
                .lse = deltas.lse,
                .grad_lse = deltas.grad_lse});
  return result;
}

}  // namespace tilewave::attention
