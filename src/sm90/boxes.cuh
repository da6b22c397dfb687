// TMA's moves of one box of a matrix: some lines of one panel. One thread starts each.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "sm90/pipe.cuh"

namespace tilewave::sm90 {

// A box's first element. A line is a row or a column, whichever is contiguous.
struct Corner {
  int in_line;
  int line;
};

// With several blocks, it arrives at the same place, and on the same barrier, in each of them.
template <int kBlocks>
__device__ __forceinline__ void load_box(void* target, const CUtensorMap& source, Corner corner,
                                         Barrier& filled) {
  const std::int32_t at[2] = {corner.in_line, corner.line};
  if constexpr (kBlocks == 1) {
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target,
                                    &source, at, &filled.state);
  } else {
    const std::uint16_t everyone = (1 << kBlocks) - 1;
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target,
                                    &source, at, &filled.state, everyone);
  }
}

// What lies past the matrix's end is left out. The waits in atomics.cuh cover it.
__device__ __forceinline__ void store_box(const CUtensorMap& target, Corner corner,
                                          const void* source) {
  const std::int32_t at[2] = {corner.in_line, corner.line};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &target, at,
                                  source);
  cuda::ptx::cp_async_bulk_commit_group();
}

}  // namespace tilewave::sm90
