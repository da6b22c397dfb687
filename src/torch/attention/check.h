// What makes a call invalid, and which valid calls the kernels take. All of it is known on the
// host.
//
// These are the binding's only checks, and many of the calls that pass them never reach the core.
// The core checks its views again, for its own callers.
#pragma once

#include <cstdint>
#include <string>

#include "attention/call.h"

namespace tilewave::binding {

// The functions name their arguments differently. PyTorch's also takes any rank, and broadcasts.
enum class Function : std::uint8_t { kPytorch, kTilewave };

// For tilewave.attention(), `call` has 4-D tensors, and lengths and sinks of any dtype.
Problem why_invalid(const Call& call, Function function = Function::kPytorch);

// For a valid call: the sizes of its result before length and value dim.
Shape leading_sizes(const Call& call);

// For a valid call: the reason that tilewave.stats() reports, or nothing if the kernels take it.
Problem why_not_served(const Call& call);

// The same, or that it needs a derivative which tilewave::attention cannot give.
Problem why_not_own_op(const Call& call);

}  // namespace tilewave::binding
