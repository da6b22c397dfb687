// What both passes of a norm share.
//
// The lanes of a row hold it in registers, so it is read once. A row too wide for that has several
// tiles. A block then stores one of them, and reads the others only to finish the row's sums.
#pragma once

#include "layers/threads.cuh"
#include "tilewave/layers.h"

namespace tilewave::layers {

inline constexpr int kMaxNormLanes = 512;
inline constexpr int kNotHeld = -1;

// This lane's part of the block's tile. `load(column)` gives one chunk of all that a pass reads.
template <int kChunks, int kCount, class Load>
class LaneTile {
 public:
  using Loaded = std::invoke_result_t<Load, int>;

  // A lane without a row has a `width` of 0.
  __device__ LaneTile(int width, const Load& load) : width_(width), load_(load) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = column_of<kChunks, kCount>(chunk);
      if (column < width_) held_[chunk] = load_(column);
    }
  }

  // Calls use(loaded, column, chunk) for each chunk that is held.
  template <class Use>
  __device__ void for_held(const Use& use) const {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const int column = column_of<kChunks, kCount>(chunk);
      if (column < width_) use(held_[chunk], column, chunk);
    }
  }

  // The sums over the whole row of what add(loaded, column, chunk or kNotHeld, sums) adds.
  template <int kSums, class Add>
  __device__ Floats<kSums> sum(const Add& add) const {
    Floats<kSums> sums{};
    for_held(
        [&](const Loaded& loaded, int column, int chunk) { add(loaded, column, chunk, sums); });
    if (gridDim.y > 1) {
#pragma unroll 1
      for (int chunk = 0; column_of<kChunks, kCount>(chunk, 0) < width_; ++chunk) {
        const int column = column_of<kChunks, kCount>(chunk, 0);
        if (static_cast<unsigned>(chunk / kChunks) == blockIdx.y) continue;
        add(load_(column), column, kNotHeld, sums);
      }
    }
    return sum_lanes(sums);
  }

  // The row's mean, of the member `x` of what is loaded.
  __device__ float mean(int width) const {
    const auto add = [](const Loaded& loaded, int /*column*/, int /*chunk*/, Floats<1>& sums) {
      for (const float value : loaded.x.widen().values) sums[0] += value;
    };
    return sum<1>(add)[0] / static_cast<float>(width);
  }

 private:
  int width_;
  const Load& load_;
  Loaded held_[kChunks];
};

// What n is multiplied by. The offset is added in float32, where a small weight does not vanish.
template <int kCount>
__device__ Floats<kCount> gain_at(Row weight, float offset, int column) {
  if (weight.data == nullptr) return floats_of<kCount>([](int /*index*/) { return 1.0F; });
  const Floats<kCount> stored = load_floats<kCount>(weight, column);
  return floats_of<kCount>([&](int index) { return stored[index] + offset; });
}

}  // namespace tilewave::layers
