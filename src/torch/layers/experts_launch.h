// The calls of tilewave/experts.h, for torch tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "tilewave/experts.h"

namespace tilewave::binding {

// The rows of one batch. Matrices are 16-bit, on the device of the tables, and addressable.
struct RoutedRows {
  at::Tensor tables;
  std::int64_t tokens, top_k, experts;

  // `choices` is int64 [tokens, top_k].
  static RoutedRows of(const at::Tensor& choices, std::int64_t experts);

  at::Tensor gather(const at::Tensor& of_tokens) const;
  at::Tensor sum(const at::Tensor& rows) const;

  // These two go through the dispatcher, where a meter counts them. `weights` is [experts, k, n].
  at::Tensor product(const at::Tensor& rows, const at::Tensor& weights,
                     const at::Tensor& bias = {}) const;
  // The gradient of such `weights`, in their layout.
  at::Tensor weight_gradient(const at::Tensor& rows, const at::Tensor& grad,
                             const at::Tensor& weights) const;

  // The sum of each expert's rows.
  at::Tensor bias_gradient(const at::Tensor& grad) const;

  // `weights` is float32 [tokens, top_k].
  at::Tensor gate(const at::Tensor& gate_up, const at::Tensor& weights,
                  const ExpertGate& form) const;

  struct GateGradients {
    at::Tensor gate_up, weights;
  };
  // `hidden` comes with its gradient, and gets the result of gate() again.
  GateGradients gate_gradients(const at::Tensor& gate_up, const at::Tensor& weights,
                               const ExpertGate& form, const at::Tensor& hidden) const;
};

}  // namespace tilewave::binding
