// The rules for the arguments of tilewave::gemm.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace tilewave::binding {

// Throws ValueError unless a @ b + bias is defined.
void check_product(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                   std::int64_t free_sms);

}  // namespace tilewave::binding
