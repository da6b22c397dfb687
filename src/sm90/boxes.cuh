// TMA's moves of one box of a matrix: some lines of one panel. One thread starts each.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "sm90/pipe.cuh"
#include "sm90/tensor_map.h"

namespace tilewave::sm90 {

// A box's first element. A line is a row or a column, whichever is contiguous.
struct Corner {
  int in_line;
  int line;
  int matrix;
};

// With several blocks, it arrives at the same place, and on the same barrier, in each of them.
template <int kBlocks>
__device__ __forceinline__ void load_box(void* target, const MatrixMap& source, Corner corner,
                                         Barrier& filled) {
  const std::int32_t at[3] = {corner.in_line, corner.line, corner.matrix * source.matrix_step};
  if constexpr (kBlocks == 1) {
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target,
                                    &source.map, at, &filled.state);
  } else {
    const std::uint16_t everyone = (1 << kBlocks) - 1;
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, target,
                                    &source.map, at, &filled.state, everyone);
  }
}

// What lies past the matrix's end is left out. The waits in atomics.cuh cover it.
__device__ __forceinline__ void store_box(const MatrixMap& target, Corner corner,
                                          const void* source) {
  const std::int32_t at[3] = {corner.in_line, corner.line, corner.matrix * target.matrix_step};
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &target.map, at,
                                  source);
  cuda::ptx::cp_async_bulk_commit_group();
}

// The same, but it is added to what is there, in the map's dtype.
__device__ __forceinline__ void add_box(const MatrixMap& target, Corner corner,
                                        const void* source) {
  const std::int32_t at[3] = {corner.in_line, corner.line, corner.matrix * target.matrix_step};
  cuda::ptx::cp_reduce_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared,
                                         cuda::ptx::op_add, &target.map, at, source);
  cuda::ptx::cp_async_bulk_commit_group();
}

}  // namespace tilewave::sm90
