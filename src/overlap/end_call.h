// The last kernel of each call.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "overlap/communicators.h"

namespace tilewave::overlap {

// Counts the call as ended. NCCL's kernels end quietly when they are aborted, so after a failure
// this fills the dense result with NaN: nobody must train on what they left.
void end_call(Health* health, std::uint32_t call, const MatrixView& result, cudaStream_t stream);

}  // namespace tilewave::overlap
