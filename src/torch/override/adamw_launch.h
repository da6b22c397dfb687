// The core's AdamW, for a call of aten::_fused_adamw_.
#pragma once

#include "common/boxed_arguments.h"

namespace tilewave::binding {

// Enqueues the step on the current stream of its device. Returns false, with nothing changed, for
// a call that the kernel does not take, which includes all that PyTorch refuses.
bool try_adamw(const Arguments& arguments);

}  // namespace tilewave::binding
