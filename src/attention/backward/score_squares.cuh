// The logits of 16 queries x 16 keys, found by one warp straight from global memory.
//
// This is slow, and serves the two rare paths of the backward pass: rows whose `lse` is too large
// to recover P from and comes without its parts, and rows that overflowed float16. mma.sync rounds
// as wgmma does, so a logit is exactly the one that the main kernel gets.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/common/alibi.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softcap.cuh"
#include "attention/common/softmax.cuh"
#include "attention/mask/dense_mask.cuh"
#include "attention/plan/packing.h"
#include "attention/plan/tuning.h"
#include "sm90/mma.cuh"

namespace tilewave::attention {

template <class T>
struct ScoreSquares {
  static constexpr int kSide = 16;
  using Square = sm90::Accumulator<kSide>;

  Rows<T> q, k;
  DenseMask mask;
  Shape shape;
  float scale;
  Softcap softcap;
  AlibiBias alibi;
  Span whole;
  const Span* spans;  // In its place, if the sequences are packed.
  int segments;

  static ScoreSquares of(const Launch& job, const AttentionBackward& call,
                         const BackwardPlan& plan) {
    return {.q = Rows<T>::of(call.q),
            .k = Rows<T>::of(call.k),
            .mask = DenseMask::of(job, plan.mask),
            .shape = job.request.shape,
            .scale = job.logit_scale(),
            .softcap = Softcap::of(job),
            .alibi = AlibiBias::of(job),
            .whole = job.request.whole(),
            .spans = job.at<Span>(plan.packing.spans),
            .segments = job.request.segments};
  }

  // The sequence that holds this query, or this key.
  __device__ __forceinline__ Span span_of(int row, bool is_key = false) const {
    if (spans == nullptr) return whole;
    return span_at(spans, segments, row,
                   [&](const Span& span) { return is_key ? span.k.begin : span.q.begin; });
  }

  __device__ __forceinline__ Block block_at(const Corner& corner) const {
    return mask.blocks_at<kBlockSide, kBlockSide>(corner).at(0, 0);
  }

  // Q K^T or dO V^T for one square. Rows past the end repeat the last one.
  __device__ __forceinline__ Square products(const Rows<T>& by_query, const Rows<T>& by_key,
                                             const Corner& corner) const {
    const int lane = sm90::lane_index();
    const T* queries[2];
    const T* keys[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = sm90::fragment_row(lane, half);
      queries[half] =
          by_query.at({corner.batch, corner.head, smaller(corner.query + row, shape.q_len - 1)});
      keys[half] = by_key.at(
          {corner.batch, corner.head / shape.group(), smaller(corner.key + row, shape.kv_len - 1)});
    }
    // A pair of blocks sums its two halves of the columns apart.
    Square sums{};
    Square earlier{};
#pragma unroll 2
    for (int first = 0; first < by_key.columns; first += 16) {
      if (first == kColumnsPerBlock) {
        earlier = sums;
        sums = {};
      }
      sm90::PackedTile<T, 16> left;
      sm90::PackedTile<T, 16> right;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int column = first + sm90::fragment_column(lane, 2 * r);
        const auto pair = [&](const T* row) {
          return column < by_key.columns ? __ldca(reinterpret_cast<const unsigned*>(row + column))
                                         : 0;
        };
        left.pairs[r] = pair(queries[r % 2]);
        right.pairs[r] = pair(keys[r % 2]);
      }
      sm90::add_row_products(sums, left, right);
    }
#pragma unroll
    for (int i = 0; i < sums.kSize; ++i) sums[i] += earlier[i];
    return sums;
  }

  // The scores, or with a soft cap their tanh.
  __device__ __forceinline__ Square scores(const Corner& corner) const {
    Square square = products(q, k, corner);
    if (softcap.is_on) softcap.squash(square);
    return square;
  }

  // Turns those into logits, which are minus infinity where a query does not see a key.
  __device__ __forceinline__ void make_logits(Square& square, Block block,
                                              const Corner& corner) const {
    const Place place = Place::of<Down::kQueries>(corner);
    sm90::scale_rows(square, scale, scale);
    if (block != Block::kKept) {
      mask.apply_to_rows<T>(square, block, corner.batch, corner.head, place);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (alibi.is_on()) {
        const Span span = span_of(smaller(place.rows[half], shape.q_len - 1));
        alibi.add_to_row<Down::kQueries>(square, half, span, corner);
      }
      const Keys seen = keys_of(place.rows[half]);
      keep_of_row(square, half, seen.first - corner.key, seen.limit - corner.key, -INFINITY);
    }
  }

  // The softmax totals of 16 queries, which may be of several sequences.
  __device__ __forceinline__ OnlineSoftmax totals_of(sm90::TileOrigin strip) const {
    const Keys own = keys_of(strip.row + (sm90::lane_index() % 16));
    const int first = __reduce_min_sync(sm90::kAllLanes, own.first) / kSide * kSide;
    const int end = __reduce_max_sync(sm90::kAllLanes, own.limit);
    OnlineSoftmax softmax;
#pragma unroll 1
    for (Corner corner{strip.batch, strip.head, strip.row, first}; corner.key < end;
         corner.key += kSide) {
      const Block block = block_at(corner);
      if (block == Block::kHidden) continue;
      Square logits = scores(corner);
      make_logits(logits, block, corner);
      softmax.weigh</*kAlwaysSubtract=*/true>(logits);
    }
    return softmax;
  }

 private:
  struct Keys {
    int first;
    int limit;
  };

  __device__ __forceinline__ Keys keys_of(int row) const {
    row = smaller(row, shape.q_len - 1);
    const Span span = span_of(row);
    return {span.first_key(row), span.key_limit(row)};
  }
};

}  // namespace tilewave::attention
