// The kernels that tilewave.enable() puts in front of PyTorch's own. They stay registered after
// disable(), passing every call on, because the dispatch table must not change under other threads.
#pragma once

#include <torch/library.h>

namespace tilewave::binding {

// aten::scaled_dot_product_attention, which eager code calls.
void override_composite(torch::Library& aten);

// The cuDNN, flash and efficient operators, which a traced graph calls, and the inner efficient
// ones.
void override_fused_ops();

// The inner flash and cuDNN operators, which varlen_attn() calls.
void override_varlen_ops();

// aten::_fused_adamw_, with a number or a tensor as its learning rate.
void override_adamw(torch::Library& aten);

}  // namespace tilewave::binding
