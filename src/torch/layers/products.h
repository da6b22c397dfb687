// The matrix products of linear layers, on cuBLAS.
#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include "layers/layer_op.h"

namespace tilewave::binding {

inline bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

inline bool is_dense(const at::Tensor& tensor) {
  return is_strided(tensor) && tensor.is_contiguous();
}

inline at::Tensor as_matrix(const at::Tensor& rows) {
  if (!rows.defined() || rows.dim() == 2) return rows;
  return rows.reshape(
      {c10::multiply_integers(rows.sizes().slice(0, rows.dim() - 1)), rows.size(-1)});
}

// The sizes of `rows`, with another width.
inline at::DimVector sizes_with_width(const at::Tensor& rows, std::int64_t width) {
  at::DimVector sizes(rows.sizes());
  sizes.back() = width;
  return sizes;
}

// By the operators that PyTorch's linear() ends in, which a selective checkpoint's policy names.
inline at::Tensor product_plus_bias(const at::Tensor& left, const at::Tensor& right,
                                    const at::Tensor& bias) {
  return bias.defined() ? at::addmm(bias, left, right) : left.mm(right);
}

// How a backward pass multiplies.
struct GradientProduct {
  bool is_plain;  // See is_plain_backward(). Otherwise it takes only PyTorch's usual operators.
  bool is_wide;   // The gradient is that of a float32 tensor, which autocast has narrowed.

  // left @ right + sum. `sum` is undefined, or an earlier result, which this may write over.
  at::Tensor operator()(const at::Tensor& left, const at::Tensor& right,
                        const at::Tensor& sum = {}) const {
    if (!is_plain) return sum_of_defined(sum, left.mm(right));
    if (sum.defined()) return add_to(sum, left, right);
    if (!is_wide) return left.mm(right);
    return widens(left, right) ? at::mm(left, right, at::kFloat)
                               : left.to(at::kFloat).mm(right.to(at::kFloat));
  }

  // For a plain backward pass. It gives `sum` back.
  at::Tensor add_to(at::Tensor sum, const at::Tensor& left, const at::Tensor& right) const {
    if (!is_wide) return sum.addmm_(left, right);
    return widens(left, right) ? at::addmm_out(sum, sum, left, right, at::kFloat)
                               : sum.addmm_(left.to(at::kFloat), right.to(at::kFloat));
  }

  // Whether PyTorch can store the product of these 16-bit matrices in float32.
  static bool widens(const at::Tensor& left, const at::Tensor& right) {
    return has_layer_kernels(left) && left.numel() > 0 && right.numel() > 0;
  }
};

}  // namespace tilewave::binding
