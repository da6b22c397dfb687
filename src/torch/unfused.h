// Attention by its definition, on PyTorch's differentiable operators and in float32 at least. It
// takes memory for all of a sequence's scores.
#pragma once

#include <ATen/core/Tensor.h>

#include "launch.h"

namespace tilewave::binding {

// For valid operands. With dropout, `kept` says which weights remain; if it is undefined, they are
// drawn. `lse` has no elements unless it is to be differentiable.
Saved unfused_attention(const Operands& operands, const at::Tensor& kept = {});

}  // namespace tilewave::binding
