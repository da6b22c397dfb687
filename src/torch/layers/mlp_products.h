// The products of tilewave::_mlp that have an epilogue. Each gives nothing for operands that the
// kernel does not take, or that are too small to gain, and the caller then uses cuBLAS.
#pragma once

#include <optional>

#include "layers/activation.h"

namespace tilewave::binding {

// The activation's inputs or their gradients, of which the second may be undefined, and its result.
struct InnerAndHidden {
  Tensors inner;
  at::Tensor hidden;
};

// `weights` and `biases` are those of gate and up. A weight is [inputs, outputs].
std::optional<InnerAndHidden> activated_product(const at::Tensor& rows, const Tensors& weights,
                                                const Tensors& biases,
                                                const ActivationForm& activation);

// Takes grad @ weight back through the activation.
std::optional<InnerAndHidden> activated_gradient(const at::Tensor& grad, const at::Tensor& weight,
                                                 const Tensors& inner,
                                                 const ActivationForm& activation,
                                                 bool wants_hidden);

// left[0] @ right[0] + left[1] @ right[1]
OptionalTensor sum_of_products(const Tensors& left, const Tensors& right, at::ScalarType dtype);

}  // namespace tilewave::binding
