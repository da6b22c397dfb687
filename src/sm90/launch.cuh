// Kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "runtime/cuda_check.h"
#include "runtime/current_device.h"

namespace tilewave::sm90 {

struct Grid {
  int blocks;
  int threads;
  std::size_t shared_bytes = 0;
  unsigned cluster_blocks = 1;  // Unless the kernel fixes that itself.
};

// The kernel may start before the previous one has ended: see wait_for_previous_kernel().
template <class Params>
void launch(void (*kernel)(Params), Grid grid, cudaStream_t stream, const Params& params) {
  if (grid.shared_bytes > 0)
    allow_shared_bytes(reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchAttribute attributes[] = {{.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                       .val = {.programmaticStreamSerializationAllowed = 1}},
                                      {.id = cudaLaunchAttributeClusterDimension,
                                       .val = {.clusterDim = {grid.cluster_blocks, 1, 1}}}};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = stream,
                                  .attrs = attributes,
                                  .numAttrs = grid.cluster_blocks > 1 ? 2U : 1U};
  check_cuda(cudaLaunchKernelEx(&config, kernel, params), "cudaLaunchKernelEx");
}

}  // namespace tilewave::sm90
