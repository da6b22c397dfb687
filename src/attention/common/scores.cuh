// A warp's 16 rows of a tile of scores: where they lie, and ways to hide some of them.
//
// Hiding selects, and never adds or multiplies, so whatever an element held is gone.
#pragma once

#include <cstdint>

#include "attention/plan/shape.h"
#include "attention/plan/span.h"
#include "sm90/tiles.cuh"

namespace tilewave::attention {

// What runs down the tile: queries in S, and keys in its transpose.
enum class Down : std::uint8_t { kQueries, kKeys };

// The first of the warp's scores.
struct Corner {
  int batch;
  int head;
  int query;
  int key;

  __device__ __forceinline__ Corner moved_by_keys(int keys) const {
    return {batch, head, query, key + keys};
  }

  __device__ __forceinline__ Corner moved_by_queries(int queries) const {
    return {batch, head, query + queries, key};
  }

  template <Down kDown>
  __device__ __forceinline__ int row() const {
    return kDown == Down::kQueries ? query : key;
  }
  template <Down kDown>
  __device__ __forceinline__ int column() const {
    return kDown == Down::kQueries ? key : query;
  }
};

// The rows of a thread's upper and lower half, and the column of its first register.
struct Place {
  int rows[2];
  int first_column;

  // For paths that are seldom taken: nothing derived from it is computed ahead of their branch,
  // where it would take registers from the usual path.
  template <Down kDown>
  static __device__ __forceinline__ Place of(const Corner& corner) {
    int lane = sm90::lane_index();
    sm90::pin_register(lane);
    const int row = corner.row<kDown>();
    return {.rows = {row + sm90::fragment_row(lane, 0), row + sm90::fragment_row(lane, 1)},
            .first_column = corner.column<kDown>() + sm90::fragment_column(lane, 0)};
  }

  __device__ __forceinline__ int row(int index) const { return rows[sm90::fragment_half(index)]; }
  __device__ __forceinline__ int column(int index) const {
    return first_column + sm90::fragment_column(0, index);
  }
  template <Down kDown>
  __device__ __forceinline__ int query(int index) const {
    return kDown == Down::kQueries ? row(index) : column(index);
  }
  template <Down kDown>
  __device__ __forceinline__ int key(int index) const {
    return kDown == Down::kQueries ? column(index) : row(index);
  }
};

enum class Hide : std::uint8_t { kFromCut, kBeforeCut };

// Cuts a thread's upper (`half` 0) or lower row at one column, which may lie outside the tile.
template <Hide kHide, int kColumns>
__device__ __forceinline__ void cut_row(sm90::Accumulator<kColumns>& tile, int half, int cut,
                                        float replacement) {
  const int before = sm90::elements_before(sm90::lane_index(), cut);
#pragma unroll
  for (int element = 0; element < kColumns / 4; ++element) {
    // Bits of a word turn into predicates seven at a time; comparisons cost one instruction each.
    const std::uint32_t from_cut =
        __funnelshift_lc(0U, ~0U, larger(before - (element / 32 * 32), 0));
    const bool is_from_cut = (from_cut & (1U << (element % 32))) != 0;
    float& value = tile[(element / 2 * 4) + (2 * half) + (element % 2)];
    value = is_from_cut == (kHide == Hide::kFromCut) ? replacement : value;
  }
}

// Hides the keys past kv_len, and those that a causal mask hides.
template <Down kDown, int kColumns>
__device__ __forceinline__ void hide_unseen(sm90::Accumulator<kColumns>& tile, const Shape& shape,
                                            const Corner& corner, float replacement) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = corner.row<kDown>() + sm90::fragment_row(sm90::lane_index(), half);
    if constexpr (kDown == Down::kQueries) {
      cut_row<Hide::kFromCut>(tile, half, shape.key_limit(row) - corner.key, replacement);
    } else {
      cut_row<Hide::kBeforeCut>(tile, half, shape.first_query(row) - corner.query, replacement);
    }
  }
}

// Leaves of a thread's upper or lower row only the columns from `first` up to `limit`.
template <int kColumns>
__device__ __forceinline__ void keep_of_row(sm90::Accumulator<kColumns>& tile, int half, int first,
                                            int limit, float replacement) {
  static_assert(kColumns <= 128);
  const auto from = [](int cut) {
    return __funnelshift_lc(0U, ~0U, larger(sm90::elements_before(sm90::lane_index(), cut), 0));
  };
  const std::uint32_t kept = from(first) & ~from(limit);
#pragma unroll
  for (int element = 0; element < kColumns / 4; ++element) {
    float& value = tile[(element / 2 * 4) + (2 * half) + (element % 2)];
    value = (kept & (1U << element)) != 0 ? value : replacement;
  }
}

// Hides all that is outside a span's window or past its keys.
template <Down kDown, int kColumns>
__device__ __forceinline__ void hide_unseen(sm90::Accumulator<kColumns>& tile, const Span& span,
                                            const Corner& corner, float replacement) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = corner.row<kDown>() + sm90::fragment_row(sm90::lane_index(), half);
    const int first = kDown == Down::kQueries ? span.first_key(row) : span.first_query(row);
    const int limit = kDown == Down::kQueries ? span.key_limit(row) : span.query_limit(row);
    keep_of_row(tile, half, first - corner.column<kDown>(), limit - corner.column<kDown>(),
                replacement);
  }
}

// A bit for each of a thread's registers in up to 64 columns. The two of a pair are 16 bits apart,
// so that one `movmatrix` transposes all of a warp's 8x8 blocks.
struct KeepWord {
  std::uint32_t bits = ~0U;

  static __device__ __forceinline__ constexpr std::uint32_t bit(int index) {
    return 1U << ((index / 2) + (index % 2 * 16));
  }
  __device__ __forceinline__ bool keeps(int index) const { return (bits & bit(index)) != 0; }

  // The word covers the tile's columns from `first_column` on.
  template <int kColumns>
  __device__ __forceinline__ void hide_others(sm90::Accumulator<kColumns>& tile, float replacement,
                                              int first_column = 0) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
#pragma unroll
      for (int i = odd; i < smaller(kColumns / 2, 32); i += 2) {
        float& value = tile[(first_column / 2) + i];
        value = keeps(i) ? value : replacement;
      }
    }
  }
};

}  // namespace tilewave::attention
