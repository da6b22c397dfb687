// A call of tilewave.attention() as one call of a fused kernel of PyTorch's.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "attention/call.h"

namespace tilewave::binding {

// Whether a fused kernel has this call's dtype and options. It may yet need a mask for the call's
// window or packing.
bool has_fused_options(const Call& call);

// For a valid call. Nothing, if that needs a mask that the call does not bring, or if no fused
// kernel takes it.
std::optional<at::Tensor> fused_attention(const Call& call);

}  // namespace tilewave::binding
