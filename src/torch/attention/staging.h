// Each pass copies the inputs that the kernels cannot read. Where a backward will follow, the copy
// is made beforehand instead, so that autograd saves it and both passes share it.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// tilewave::attention, for a call that the kernels take.
Saved stage_and_attend(const Call& call);

}  // namespace tilewave::binding
