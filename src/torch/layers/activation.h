// The parts of tilewave::_activation that tilewave::_mlp uses too.
#pragma once

#include <cstdint>
#include <optional>

#include "layers/layer_op.h"

namespace tilewave::binding {

// f(x), or f(x) * up. With `gate_half`, the last dimension of x holds both, and that half of it
// goes to f. Each `inputs` is x and `up`, which may be undefined.
struct ActivationForm {
  std::optional<std::int64_t> gate_half;
  Activation kind;

  void save(AutogradContext* context) const;
  static ActivationForm saved_in(AutogradContext* context);

  // What goes to f, and what multiplies the result.
  Tensors gate_and_up(const Tensors& inputs) const;

  at::Tensor definition(const Tensors& inputs, at::ScalarType dtype) const;

  // The kernel, or off the GPU the definition.
  at::Tensor result(const Tensors& inputs, at::ScalarType dtype) const;

  // The kernel. If there is an `out`, which may be `grad`, it gets the result again.
  Tensors gradients(const Tensors& inputs, const at::Tensor& grad,
                    const at::Tensor& out = {}) const;
};

}  // namespace tilewave::binding
