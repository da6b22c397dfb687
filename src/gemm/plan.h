// What a dense GEMM launches on the current device, and how it divides its workspace.
#pragma once

#include <cstddef>

#include "gemm/tuning.h"
#include "runtime/ticket_counter.h"

namespace tilewave {

// A workspace starts with counters, for where the stream has none. The partial sums follow.
inline constexpr std::size_t kGemmCounterBytes = 2048;
static_assert(kGemmCounterBytes >= kStreamCounters * sizeof(unsigned));

std::size_t workspace_bytes(const Tiling& tiling);

// Checks the arguments, but for the workspace.
Tiling checked_tiling(const Product& product, const GemmOptions& options, bool has_workspace);

// The counters of a launch that is split along k, once its workspace is checked.
unsigned* counters_of_split(const Tiling& tiling, Workspace workspace, cudaStream_t stream);

}  // namespace tilewave
