// A call of tilewave.attention() as one call of a fused kernel of PyTorch's.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "attention/launch.h"

namespace tilewave::binding {

// Whether a fused kernel has this call's dtype and options. It may yet need a mask for the call's
// window or packing.
bool has_fused_options(const Operands& operands);

// For valid operands. Nothing, if that needs a mask that the call does not bring, or if no fused
// kernel takes it.
std::optional<at::Tensor> fused_attention(const Operands& operands);

}  // namespace tilewave::binding
