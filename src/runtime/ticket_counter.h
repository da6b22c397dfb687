// The device counter from which the blocks of a persistent kernel draw their work.
#pragma once

#include <cuda_runtime_api.h>

namespace tilewave {

// A ticket counter may be followed by up to 256 more, which follow the same rules.
inline constexpr int kStreamCounters = 1 + 256;

// A counter that is 0 when the next kernel on `stream` starts, and that no kernel running at the
// same time shares. The kernel must leave it at 0.
//
// Each stream keeps a counter of its own, so that usually nothing has to be cleared. A captured
// graph may be replayed on any stream, so under capture, and once the streams' counters have run
// out, this clears and returns `spare`: `count` words of the call's workspace.
unsigned* zeroed_ticket_counter(cudaStream_t stream, unsigned* spare, int count = 1);

// The same for a kernel that can do without: null in place of `spare`.
unsigned* stream_ticket_counter(cudaStream_t stream);

}  // namespace tilewave
