// The core's product, for torch tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace tilewave::binding {

// a @ b + bias, on the current stream of their device. The product is valid, and not empty.
at::Tensor launch_gemm(const at::Tensor& a, const at::Tensor& b,
                       const std::optional<at::Tensor>& bias, int free_sms);

}  // namespace tilewave::binding
