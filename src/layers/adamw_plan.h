// AdamW's checks, and how its tensors are split among launches and blocks.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/integers.h"
#include "tilewave/optimizer.h"

namespace tilewave::optimizer {

inline constexpr int kBlockElements = 4096;

// Elements [begin, begin + count) of one of a group's tensors.
struct Chunk {
  int tensor;
  std::int64_t begin;
  int count;
};

// The tensors of one launch, none empty. It travels as a kernel parameter, so there is no copy to
// enqueue and no buffer for a CUDA graph to keep alive.
struct TensorGroup {
  // 13 of the 32 KiB that parameters may take: every launch copies all of it, however few are used.
  static constexpr int kCapacity = 256;

  int count = 0;
  int blocks = 0;
  int first_blocks[kCapacity]{};
  AdamWTensor tensors[kCapacity];

  TILEWAVE_HOST_DEVICE constexpr Chunk chunk(int block) const {
    int tensor = 0;
    for (int stride = kCapacity / 2; stride > 0; stride /= 2) {
      if (tensor + stride < count && first_blocks[tensor + stride] <= block) tensor += stride;
    }
    const std::int64_t begin = std::int64_t{block - first_blocks[tensor]} * kBlockElements;
    const std::int64_t left = tensors[tensor].size - begin;
    return {tensor, begin, left < kBlockElements ? static_cast<int>(left) : kBlockElements};
  }
};

void check(std::span<const AdamWTensor> tensors, DType dtype, const AdamWOptions& options);

// Refills `group` from the front of `tensors`, which are checked, and returns the rest.
std::span<const AdamWTensor> fill(TensorGroup& group, std::span<const AdamWTensor> tensors);

}  // namespace tilewave::optimizer
