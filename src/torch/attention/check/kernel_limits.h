// Which calls on CUDA tensors the kernels take. Each function gives the reason for handing a valid
// call back, or nothing.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "attention/call.h"

namespace tilewave::binding {

std::optional<std::string> why_kernels_refuse(const Call& call);

// For a product whose left operand is `a`.
std::optional<std::string> why_gemm_refuses(const at::Tensor& a);

}  // namespace tilewave::binding
