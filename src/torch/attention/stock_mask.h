// Masks in the form in which PyTorch's own kernels get them right.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include <limits>

namespace tilewave::binding {

// False becomes minus infinity. For cuDNN PyTorch would make it -65504, and a query that sees no
// key would then attend to all of them.
inline at::Tensor additive_mask(const at::Tensor& mask, const at::Tensor& query) {
  if (!mask.defined() || mask.scalar_type() != at::kBool) return mask;
  const at::Tensor zero = at::scalar_tensor(0, query.options().device(mask.device()));
  return at::where(mask, zero, -std::numeric_limits<double>::infinity());
}

}  // namespace tilewave::binding
