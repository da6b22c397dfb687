// Floats that go with the columns of a product, stored so that a lane reads four of its own at
// once.
#pragma once

#include "sm90/tiles.cuh"

namespace tilewave::attention {

// Where a column's value is stored: each group of 16 is permuted.
__device__ __forceinline__ int stored_position(int column) {
  return (column & ~14) | ((column & 6) << 1) | ((column & 8) >> 2);
}

// A value for each of a lane's columns, out of 64.
struct ColumnValues {
  float4 fours[4];

  // `values` is aligned to 16 bytes. Groups past `last_group` repeat it.
  static __device__ __forceinline__ ColumnValues read(const float* values, int last_group = 3) {
    const float4* first = reinterpret_cast<const float4*>(values) + (sm90::lane_index() % 4);
    return {{first[0], first[4 * smaller(1, last_group)], first[4 * smaller(2, last_group)],
             first[4 * smaller(3, last_group)]}};
  }

  // The one that goes with the accumulator's `index`-th register.
  __device__ __forceinline__ float operator[](int index) const {
    const float4 four = fours[index / 8];
    const float2 pair = index % 8 < 4 ? float2{four.x, four.y} : float2{four.z, four.w};
    return index % 2 == 0 ? pair.x : pair.y;
  }
};

// The same for the two rows of a lane.
struct RowValues {
  float halves[2];

  __device__ __forceinline__ float operator[](int index) const {
    return halves[sm90::fragment_half(index)];
  }
};

}  // namespace tilewave::attention
