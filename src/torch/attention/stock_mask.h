// Masks in the form in which PyTorch's own kernels get them right.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <limits>
#include <optional>

#include "attention/call.h"

namespace tilewave::binding {

// False becomes minus infinity. For cuDNN PyTorch would make it -65504, and a query that sees no
// key would then attend to all of them.
inline at::Tensor additive_mask(const at::Tensor& mask, const at::Tensor& query) {
  if (mask.scalar_type() != at::kBool) return mask;
  const at::Tensor zero = at::scalar_tensor(0, query.options().device(mask.device()));
  return at::where(mask, zero, -std::numeric_limits<double>::infinity());
}

inline std::optional<at::Tensor> additive_mask(const Call& call) {
  if (call.mask() == nullptr) return std::nullopt;
  return additive_mask(*call.mask(), call.query);
}

}  // namespace tilewave::binding
