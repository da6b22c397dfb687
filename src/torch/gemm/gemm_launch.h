// The core's product, for torch tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "common/tensors.h"

namespace tilewave::binding {

// For a product on CUDA whose left operand is `a`: the reason for handing it back, or nothing.
Problem why_gemm_refuses(const at::Tensor& a);

// a @ b + bias, on the current stream of their device. The product is valid, and not empty.
at::Tensor launch_gemm(const at::Tensor& a, const at::Tensor& b,
                       const std::optional<at::Tensor>& bias, int free_sms);

}  // namespace tilewave::binding
