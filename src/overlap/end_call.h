// The last kernel of each call.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "overlap/communicators.h"

namespace tilewave::overlap {

// Dense. The second may be empty.
using Results = std::array<MatrixView, 2>;

// Counts the call as ended. NCCL's kernels end quietly when they are aborted, so after a failure
// this fills the results with NaN: nobody must train on what they left.
void end_call(Health* health, std::uint32_t call, const Results& results, cudaStream_t stream);

}  // namespace tilewave::overlap
