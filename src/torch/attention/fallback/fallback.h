// tilewave.attention() for the calls that the kernels don't take, on PyTorch's operators.
//
//   fused.h          one call of a fused kernel of PyTorch's, where that computes the same
//   query_blocks.h   any call, a block of queries at a time, so that memory grows linearly
//   unfused.h        the definition, for a block that no fused kernel takes
#pragma once

#include "attention/call.h"

namespace tilewave::binding {

// For a valid call with 4-D tensors, and both lengths or neither. `lse` has no elements unless it
// is to be differentiable.
Saved fallback_attention(const Call& call);

}  // namespace tilewave::binding
