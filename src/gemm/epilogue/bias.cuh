// The epilogue operation that adds Product::bias.
#pragma once

#include <cstdint>

#include "sm90/tiles.cuh"

namespace tilewave::gemm_kernel {

struct Bias {
  const void* values;

  __device__ __forceinline__ bool is_skipped() const { return values == nullptr; }

  template <class T>
  __device__ __forceinline__ float2 apply(float2 pair, int /*row*/, int column) const {
    const float2 bias = sm90::unpack_pair<T>(static_cast<const std::uint32_t*>(values)[column / 2]);
    return {pair.x + bias.x, pair.y + bias.y};
  }
};

}  // namespace tilewave::gemm_kernel
