// A view [batch, heads, rows, columns] for kernels that address it themselves, without TMA.
#pragma once

#include <cstdint>

#include "sm90/global_memory.cuh"
#include "tilewave/tensor.h"

namespace tilewave::attention {

// A strip is up to 16 consecutive rows of one head: what one warp holds of a tile.
inline int strip_count(const TensorView& view) {
  return static_cast<int>(view.sizes[0] * view.sizes[1] * ceil_div(view.sizes[2], 16));
}

template <class T>
struct Rows {
  T* data;
  std::int64_t batch_stride;
  std::int64_t head_stride;
  std::int64_t row_stride;
  int heads;
  int length;
  int columns;

  static Rows of(const TensorView& view) {
    return {.data = static_cast<T*>(view.data),
            .batch_stride = view.strides[0],
            .head_stride = view.strides[1],
            .row_stride = view.strides[2],
            .heads = static_cast<int>(view.sizes[1]),
            .length = static_cast<int>(view.sizes[2]),
            .columns = static_cast<int>(view.sizes[3])};
  }

  __device__ __forceinline__ T* at(sm90::TileOrigin origin) const {
    return data + (origin.batch * batch_stride) + (origin.head * head_stride) +
           (origin.row * row_stride);
  }

  // Heads vary fastest, so neighbouring strips are neighbours in memory when tokens come first.
  __device__ __forceinline__ sm90::TileOrigin strip_origin(int strip) const {
    const int strips_per_head = ceil_div(length, 16);
    return {.batch = strip / heads / strips_per_head,
            .head = strip % heads,
            .row = strip / heads % strips_per_head * 16};
  }

  // Where that row's entry is in a contiguous array [batch, heads, rows].
  __device__ __forceinline__ std::int64_t flat_index(sm90::TileOrigin origin) const {
    return (static_cast<std::int64_t>((origin.batch * heads) + origin.head) * length) + origin.row;
  }

  // A warp stores what lies inside the view of its 16 rows.
  template <class Tile>
  __device__ __forceinline__ void store(sm90::TileOrigin origin, int first_column,
                                        const Tile& rows) const {
    origin.row += sm90::fragment_row(sm90::lane_index(), 0);
    T* upper = at(origin) + first_column;
    const int count = columns - first_column;
    sm90::store_rows(sm90::RowTargets<T>{.starts = {upper, upper + (8 * row_stride)},
                                         .columns = {origin.row < length ? count : 0,
                                                     origin.row + 8 < length ? count : 0}},
                     rows);
  }
};

}  // namespace tilewave::attention
