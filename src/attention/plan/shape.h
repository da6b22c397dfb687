// The sizes of a checked attention call, and which keys each query sees.
#pragma once

#include "runtime/integers.h"

namespace tilewave::attention {

struct Shape {
  int batch;
  int heads;
  int kv_heads;
  int q_len;
  int kv_len;
  int head_dim;
  int value_dim;
  bool causal;  // From the top left, with no window. A Span says the rest.

  // Query heads to a key head.
  TILEWAVE_HOST_DEVICE constexpr int group() const { return heads / kv_heads; }

  TILEWAVE_HOST_DEVICE constexpr int widest_dim() const { return larger(head_dim, value_dim); }

  // Query `row` sees the keys before this one.
  TILEWAVE_HOST_DEVICE constexpr int key_limit(int row) const {
    return causal ? smaller(row + 1, kv_len) : kv_len;
  }

  // Key `key` is seen by the queries from this one on; by none, if that is q_len or more.
  TILEWAVE_HOST_DEVICE constexpr int first_query(int key) const {
    if (key >= kv_len) return q_len;
    return causal ? key : 0;
  }
};

// The key tiles that a query tile meets, or the reverse. A tile is cut if it needs masking, because
// it holds a pair that is not visible. Keys past the end count as such, since they load as 0, and
// that gives a score like any other.
struct Tiles {
  int begin;
  int end;
  int first_uncut;
  int uncut_limit;

  TILEWAVE_HOST_DEVICE static constexpr Tiles none_at(int tile) { return {tile, tile, 0, 0}; }

  TILEWAVE_HOST_DEVICE constexpr int size() const { return end - begin; }
  TILEWAVE_HOST_DEVICE constexpr bool is_cut(int tile) const {
    return tile < first_uncut || tile >= uncut_limit;
  }
};

// The key tiles of a query tile.
TILEWAVE_HOST_DEVICE constexpr Tiles key_tiles_of(const Shape& shape, int first_row, int rows,
                                                  int tile_keys) {
  const int last_row = smaller(first_row + rows, shape.q_len) - 1;
  return {.begin = 0,
          .end = ceil_div(shape.key_limit(last_row), tile_keys),
          .first_uncut = 0,
          .uncut_limit = shape.key_limit(first_row) / tile_keys};
}

// The query tiles that see a key tile.
TILEWAVE_HOST_DEVICE constexpr Tiles query_tiles_of(const Shape& shape, int first_key, int keys,
                                                    int tile_queries) {
  const int first_row = shape.first_query(first_key);
  const int end = ceil_div(shape.q_len, tile_queries);
  return {.begin = first_row < shape.q_len ? first_row / tile_queries : end,
          .end = end,
          .first_uncut = ceil_div(shape.first_query(first_key + keys - 1), tile_queries),
          .uncut_limit = end};
}

}  // namespace tilewave::attention
