// Recomputes the softmax totals of 16 queries, for rows whose `lse` is too large to recover P from.
//
// It is slow, as one warp reads all the keys without shared memory, but only such rows pay for it.
// mma.sync rounds as wgmma does, so the largest logit is exactly the one that the main kernel gets.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/dense_mask.cuh"
#include "attention/packing.h"
#include "attention/rows.cuh"
#include "attention/softcap.cuh"
#include "attention/softmax.cuh"
#include "sm90/mma.cuh"

namespace tilewave::attention {

template <class T>
struct RowTotals {
  Rows<T> q, k;
  DenseMask mask;
  Shape shape;
  float scale;
  Softcap softcap;
  Span whole;
  const Span* spans;  // In its place, if the sequences are packed.
  int pieces;

  // The strip's rows may be of several sequences.
  __device__ __forceinline__ OnlineSoftmax of(sm90::TileOrigin strip) const {
    const Keys own = keys_of(strip.row + (sm90::lane_index() % 16));
    const int first = __reduce_min_sync(sm90::kAllLanes, own.first) / kKeys * kKeys;
    const int end = __reduce_max_sync(sm90::kAllLanes, own.limit);
    OnlineSoftmax softmax;
#pragma unroll 1
    for (Corner corner{strip.batch, strip.head, strip.row, first}; corner.key < end;
         corner.key += kKeys) {
      const Block block = mask.blocks_at<kBlockSide, kBlockSide>(corner).at(0, 0);
      if (block == Block::kHidden) continue;
      const Place place = Place::of<Down::kQueries>(corner);
      sm90::Accumulator<kKeys> logits = scores(corner, place);
      if (softcap.is_on) softcap.squash(logits);
      sm90::scale_rows(logits, scale, scale);
      if (block != Block::kKept) {
        mask.apply_entries<T>(logits, block, corner.batch, corner.head, place);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Keys seen = keys_of(place.rows[half]);
        keep_of_row(logits, half, seen.first - corner.key, seen.limit - corner.key, -INFINITY);
      }
      softmax.weigh</*kAlwaysSubtract=*/true>(logits);
    }
    return softmax;
  }

 private:
  static constexpr int kKeys = 16;

  struct Keys {
    int first;
    int limit;
  };

  __device__ __forceinline__ Keys keys_of(int row) const {
    row = smaller(row, q.length - 1);
    Span span = whole;
    if (spans != nullptr)
      span = span_at(spans, pieces, row, [](const Span& s) { return s.q.begin; });
    return {span.first_key(row), span.key_limit(row)};
  }

  __device__ __forceinline__ sm90::Accumulator<kKeys> scores(const Corner& corner,
                                                             const Place& place) const {
    const int lane = sm90::lane_index();
    const T* queries[2];
    const T* keys[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = corner.key + sm90::fragment_row(lane, half);
      queries[half] = q.at({corner.batch, corner.head, smaller(place.rows[half], q.length - 1)});
      keys[half] = k.at({corner.batch, corner.head / shape.group(), smaller(key, k.length - 1)});
    }
    sm90::Accumulator<kKeys> sums{};
#pragma unroll 2
    for (int first = 0; first < shape.head_dim; first += 16) {
      sm90::PackedTile<T, 16> left;
      sm90::PackedTile<T, 16> right;
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        const int column = first + sm90::fragment_column(lane, 2 * r);
        const auto pair = [&](const T* row) {
          return column < shape.head_dim ? __ldca(reinterpret_cast<const unsigned*>(row + column))
                                         : 0;
        };
        left.pairs[r] = pair(queries[r % 2]);
        right.pairs[r] = pair(keys[r % 2]);
      }
      sm90::add_row_products(sums, left, right);
    }
    return sums;
  }
};

}  // namespace tilewave::attention
