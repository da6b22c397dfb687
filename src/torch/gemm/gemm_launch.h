// The core's product, for torch tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/tensors.h"

namespace tilewave::binding {

// For a product on CUDA whose left operand is `a`: the reason for handing it back, or nothing.
Problem why_gemm_refuses(const at::Tensor& a);

// Writes a @ b + bias to `out`, or adds it, on the current stream of their device. The product is
// valid, and not empty. `out` has their dtype or is float32, and overlaps neither them nor itself.
void launch_gemm(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                 const at::Tensor& out, bool adds = false, int free_sms = 0);

}  // namespace tilewave::binding
