// Decides whether `lse_parts` that come with `checks_lse_parts` belong to the call's `lse`.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/backward/score_squares.cuh"
#include "attention/common/row_shift.cuh"

namespace tilewave::attention {

template <class T>
struct CheckedParts {
  const ScoreSquares<T>& squares;
  // These two start at the first row of one head.
  const float* lse;
  const RowShift* parts;

  // Whether they serve `row`, which is the lane's own in the warp's `strip`. The main kernel
  // subtracts in one way for a whole tile, so they serve all of a tile's rows or none.
  __device__ __forceinline__ bool serve(sm90::TileOrigin strip, int row) const {
    bool serves = false;
    const int limit = smaller(strip.row + ScoreSquares<T>::kSide, squares.shape.q_len);
    for (int next = strip.row; next < limit;) {
      const Span span = squares.span_of(next);
      const int first = next - ((next - span.q.begin) % RowShift::kTileQueries);
      const int end = larger(smaller(first + RowShift::kTileQueries, span.q.end), next + 1);
      const bool serves_tile = serve_tile({strip.batch, strip.head, first}, end, span);
      if (row >= next) serves = serves_tile;
      next = end;
    }
    return serves;
  }

 private:
  __device__ __forceinline__ bool serve_tile(sm90::TileOrigin tile, int end,
                                             const Span& span) const {
    bool differs = false;
    bool is_of_scores = false;
#pragma unroll
    for (int offset = 0; offset < RowShift::kTileQueries; offset += 32) {
      const int row = smaller(tile.row + offset + sm90::lane_index(), end - 1);
      const float given = __ldcg(lse + row);
      const RowShift shift = RowShift::read(parts + row);
      const bool adds_up = shift.adds_up_to(given, squares.scale);
      const bool is_huge = RowShift::is_huge<T>(given);
      differs |= is_huge && !adds_up;
      is_of_scores |= is_huge && !shift.is_of_logits();
    }
    // Another call's parts may be of scores where this one adds mask entries to its logits.
    if (squares.mask.blocks != nullptr && __any_sync(sm90::kAllLanes, is_of_scores) != 0) {
      const int first_key = span.first_key(tile.row) / kBlockSide * kBlockSide;
      for (int key = first_key + (kBlockSide * sm90::lane_index()); key < span.key_limit(end - 1);
           key += 32 * kBlockSide) {
        const Corner corner{tile.batch, tile.head, tile.row, key};
        differs |= squares.mask.template blocks_at<RowShift::kTileQueries, kBlockSide>(corner)
                       .has_values();
      }
    }
    return __any_sync(sm90::kAllLanes, differs) == 0;
  }
};

}  // namespace tilewave::attention
