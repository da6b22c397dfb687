// Between the main kernel and postprocess, in float16: recomputes the rows of dQ and dK that an
// overflow of dS has spoilt.
//
// The main kernel rounds dS to float16 before the scale is applied, which keeps the bits of tiny
// gradients. A dS past 65,504 then becomes infinite, although the gradients may well be finite.
// That is rare, so the main kernel only counts such cases, and with none this kernel ends at once.
//
// A block takes a strip of 16 queries or keys at a time. If one of its rows is not finite, the
// block walks all the rows that the strip meets, 128 in each step: each warp computes a square of
// dS and leaves it in shared memory in float32, and each thread sums one column of the gradient.
#include <cuda_fp16.h>

#include <cmath>

#include "attention/backward/score_squares.cuh"
#include "attention/common/dropout.cuh"
#include "attention/common/row_ranges.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/sums.cuh"
#include "attention/kernels.h"
#include "sm90/launch.cuh"

namespace tilewave::attention {
namespace {

using namespace sm90;
using Squares = ScoreSquares<__half>;

constexpr int kSide = Squares::kSide;
constexpr int kWarps = 8;
constexpr int kStepRows = kSide * kWarps;

// Where the main kernel has left a gradient: in its sums, if it has any, or else in its rows.
struct Gradient {
  Rows<__half> rows;
  Sums sums;
  bool is_transposed;  // Each 16x16 square of the sums.

  __device__ __forceinline__ float& sum(Strips::Strip strip, int row, int column) const {
    const int across = column % kSide;
    return sums.element(padded(strip.origin, strip.range), is_transposed ? across : row,
                        column - across + (is_transposed ? row : across));
  }
  __device__ __forceinline__ __half& entry(Strips::Strip strip, int row, int column) const {
    return rows.at({strip.origin.batch, strip.origin.head, strip.origin.row + row})[column];
  }
};

struct Params {
  const float* overflows;
  Squares squares;
  Rows<__half> v, grad_out;
  Gradient grad_q, grad_k;
  Strips queries, keys;
  const float* delta;
  const RowShift* shifts;
  DropoutParams dropout;
  float scale;
};

// By the step's row, and then the strip's.
using SharedDs = float[kStepRows][kSide];

// It is 0 for queries past the span's end, and for keys that a query does not see.
__device__ __forceinline__ Squares::Square ds_at(const Params& params, const Span& span,
                                                 const Corner& corner) {
  const Squares& squares = params.squares;
  const Block block = squares.block_at(corner);
  if (block == Block::kHidden) return {};
  const Squares::Square scores = squares.scores(corner);
  Squares::Square logits = scores;
  squares.make_logits(logits, block, corner);

  Squares::Square ds = squares.products(params.grad_out, params.v, corner);
  if (params.dropout.is_on()) {
    DropoutPattern(params.dropout)
        .word<Down::kQueries, kSide>(params.dropout, corner.moved_by_queries(span.q.padding))
        .hide_others(ds, 0);
  }
#pragma unroll
  for (int i = 0; i < ds.kSize; ++i) {
    const int query = corner.query + fragment_row(lane_index(), fragment_half(i));
    const TileOrigin row{corner.batch, corner.head, smaller(query, span.q.end - 1)};
    const RowShift shift = params.shifts[squares.q.flat_index(row)];
    const bool is_of_scores = shift.has_parts() && !shift.is_of_logits();
    const float gap =
        is_of_scores ? (scores[i] - shift.largest) * squares.scale : logits[i] - shift.shift();
    const float weight = fast_exp2(fmaf(gap, kLog2e, -shift.offset_log2()));
    const float centred =
        fmaf(ds[i], params.dropout.kept_scale, -params.delta[squares.q.flat_index(row)]);
    ds[i] = weight * centred;
    if (query >= span.q.end) logits[i] = -INFINITY;
  }
  if (squares.softcap.is_on) Softcap::differentiate(ds, scores);
  // Last, since the rows of other sequences may hold NaN.
#pragma unroll
  for (int i = 0; i < ds.kSize; ++i) ds[i] = logits[i] != -INFINITY ? ds[i] : 0;
  return ds;
}

// The whole block calls this, for a strip of queries or of keys, and one column for each thread.
template <Down kOwn>
__device__ __forceinline__ void repair(const Params& params, Strips::Strip strip, int first_column,
                                       SharedDs& shared_ds) {
  constexpr bool kOwnsKeys = kOwn == Down::kKeys;
  const Squares& squares = params.squares;
  const Gradient& gradient = kOwnsKeys ? params.grad_k : params.grad_q;
  const bool is_summed = gradient.sums.data != nullptr;
  const Rows<__half>& streamed = kOwnsKeys ? squares.q : squares.k;
  const auto [batch, head, first] = strip.origin;
  const int rows = smaller(strip.range.end - first, kSide);
  const int thread = static_cast<int>(threadIdx.x);
  const int column = first_column + thread;
  const bool is_spoilt =
      thread < rows &&
      !isfinite(is_summed ? gradient.sum(strip, thread, first_column)
                          : __half2float(gradient.entry(strip, thread, first_column)));
  if (__syncthreads_or(static_cast<int>(is_spoilt)) == 0) return;

  const Span span = squares.span_of(first, kOwnsKeys);
  const RowRange other = kOwnsKeys ? span.q : span.k;
  const Tiles tiles = kOwnsKeys ? query_tiles_of(span, first, kSide, kSide)
                                : key_tiles_of(span, first, kSide, kSide);
  const int end = smaller(other.begin + (tiles.end * kSide), other.end);
  const int group = squares.shape.group();
  float sums[kSide] = {};
  for (int member = 0; member < (kOwnsKeys ? group : 1); ++member) {
    const int query_head = kOwnsKeys ? (head * group) + member : head;
    for (int row = other.begin + (tiles.begin * kSide); row < end; row += kStepRows) {
      const int offset = kSide * warp_index();
      const Corner corner{batch, query_head, kOwnsKeys ? row + offset : first,
                          kOwnsKeys ? first : row + offset};
      const auto ds = row + offset < end ? ds_at(params, span, corner) : Squares::Square{};
      const Place place = Place::of<Down::kQueries>({});
      bool is_lost = false;
#pragma unroll
      for (int i = 0; i < ds.kSize; ++i) {
        is_lost |= !isfinite(ds[i]);
        shared_ds[offset + (kOwnsKeys ? place.row(i) : place.column(i))]
                 [kOwnsKeys ? place.column(i) : place.row(i)] = ds[i];
      }
      // Then an input is not finite, and the strip is right as it is.
      if (__syncthreads_or(static_cast<int>(is_lost)) != 0) return;

      const int count = column < gradient.rows.columns ? smaller(end - row, kStepRows) : 0;
      const __half* entries = streamed.at({batch, kOwnsKeys ? query_head : head / group, row});
#pragma unroll 8
      for (int j = 0; j < count; ++j) {
        const float entry = __half2float(entries[(j * streamed.row_stride) + column]);
#pragma unroll
        for (int i = 0; i < kSide; ++i) sums[i] = fmaf(shared_ds[j][i], entry, sums[i]);
      }
      __syncthreads();
    }
  }
#pragma unroll
  for (int i = 0; i < kSide; ++i) {
    if (i >= rows || column >= gradient.rows.columns) continue;
    if (is_summed) {
      gradient.sum(strip, i, column) = sums[i];
    } else {
      gradient.entry(strip, i, column) = __float2half(sums[i] * params.scale);
    }
  }
}

__global__ void __launch_bounds__(32 * kWarps, 1)
    attention_backward_repair_kernel(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  if (__ldcg(params.overflows) == 0) return;
  __shared__ alignas(16) SharedDs shared_ds;
  const int parts = ceil_div(params.grad_q.rows.columns, 32 * kWarps);  // 1 or 2.
  const int first = static_cast<int>(blockIdx.x) / parts;
  const int blocks = static_cast<int>(gridDim.x) / parts;
  const int first_column = static_cast<int>(blockIdx.x) % parts * 32 * kWarps;
  for (int index = first; index < params.keys.count; index += blocks) {
    repair<Down::kKeys>(params, params.keys[index], first_column, shared_ds);
  }
  for (int index = first; index < params.queries.count; index += blocks) {
    repair<Down::kQueries>(params, params.queries[index], first_column, shared_ds);
  }
}

}  // namespace

void launch_backward_repair(const Launch& job, const AttentionBackward& call,
                            const BackwardPlan& plan) {
  if (plan.overflows.bytes == 0) return;
  const auto gradient = [&](const TensorView& view, Region sums, bool is_transposed) {
    float4* const memory = sums.bytes > 0 ? job.at<float4>(sums) : nullptr;
    return Gradient{Rows<__half>::of(view), Sums::of(view, memory, job.request.segments),
                    is_transposed};
  };
  launch(attention_backward_repair_kernel, {.blocks = job.sm_count / 2 * 2, .threads = 32 * kWarps},
         job.stream,
         Params{.overflows = job.at<float>(plan.overflows),
                .squares = Squares::of(job, call, plan),
                .v = Rows<__half>::of(call.v),
                .grad_out = Rows<__half>::of(call.grad_out),
                .grad_q = gradient(call.grad_q, plan.q_sums, false),
                .grad_k = gradient(call.grad_k, plan.k_sums, plan.wide),
                .queries = Strips::of(job, plan.packing, call.q, /*of_keys=*/false),
                .keys = Strips::of(job, plan.packing, call.k, /*of_keys=*/true),
                .delta = job.at<float>(plan.delta),
                .shifts = shifts_of(job, call, plan),
                .dropout = DropoutParams::of(call.options.dropout, job.request),
                .scale = job.scale});
}

}  // namespace tilewave::attention
