// Launches of the layers' kernels, and what the lanes of a row do together. rows.h has the terms.
#pragma once

#include <cuda_runtime.h>

#include "layers/chunk.cuh"
#include "layers/rows.h"
#include "runtime/cuda_check.h"

namespace tilewave::layers {

template <class Params>
void launch(void (*kernel)(Params), dim3 grid, dim3 block, Params params, cudaStream_t stream) {
  void* arguments[] = {&params};
  check_cuda(cudaLaunchKernel(kernel, grid, block, arguments, 0, stream), "cudaLaunchKernel");
}

// With up to `max_blocks` blocks along x.
template <class Params>
void launch(void (*kernel)(Params), Tiling tiling, const Params& params, cudaStream_t stream,
            unsigned max_blocks = UINT32_MAX) {
  const unsigned blocks = std::min(max_blocks, ceil_div(params.order.count, tiling.rows_per_block));
  launch(kernel, dim3(blocks, tiling.tiles), dim3(tiling.lanes, tiling.rows_per_block), params,
         stream);
}

// The first row that this thread works on.
__device__ inline unsigned first_row() { return blockIdx.x * blockDim.y + threadIdx.y; }

// Where chunk `chunk` of this lane starts in a tile, by default the block's own.
template <int kChunks, int kCount>
__device__ int column_of(int chunk, unsigned tile = blockIdx.y) {
  return static_cast<int>((tile * kChunks + chunk) * blockDim.x + threadIdx.x) * kCount;
}

// Combines the values of a row's lanes, in a fixed order, and gives every lane the result. All
// threads of the block must call it. Combining with `neutral` changes nothing.
template <int kCount, class Combine>
__device__ Floats<kCount> reduce_lanes(Floats<kCount> values, const Combine& combine,
                                       float neutral) {
  const int lanes = static_cast<int>(blockDim.x);
  const auto exchange = [&](int distance) {
    const auto other = [&](int index) { return __shfl_xor_sync(~0U, values[index], distance); };
    values = floats_of<kCount>([&](int index) { return combine(values[index], other(index)); });
  };
  if (lanes < kWarpSize) {
    for (int distance = lanes / 2; distance > 0; distance /= 2) exchange(distance);
    return values;
  }
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) exchange(distance);
  if (lanes == kWarpSize) return values;

  __shared__ Floats<kCount> of_warps[kWarpSize];
  const int warps = lanes / kWarpSize;
  Floats<kCount>* const of_row = of_warps + threadIdx.y * warps;
  __syncthreads();  // An earlier call's values have been read.
  if (threadIdx.x % kWarpSize == 0) of_row[threadIdx.x / kWarpSize] = values;
  __syncthreads();
  // Each group of lanes reads all the warps' values, one for each lane, and combines those.
  const int group = 2 << (31 - __clz(warps - 1));
  const int warp = static_cast<int>(threadIdx.x) & (group - 1);
  values = warp < warps ? of_row[warp] : floats_of<kCount>([&](int /*index*/) { return neutral; });
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance >= group) break;
    exchange(distance);
  }
  return values;
}

template <int kCount>
__device__ Floats<kCount> sum_lanes(const Floats<kCount>& values) {
  return reduce_lanes(values, [](float a, float b) { return a + b; }, 0);
}

}  // namespace tilewave::layers
