// Whether any meter is open.
#pragma once

#include <atomic>

namespace tilewave::binding::meter {

// Process-wide, since autograd runs a backward on threads of its own.
inline std::atomic<int> open_recorders = 0;

inline bool is_metering() { return open_recorders.load(std::memory_order_relaxed) > 0; }

}  // namespace tilewave::binding::meter
