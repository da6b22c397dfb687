#include "attention/staging.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <cstdint>

#include "attention/allocation.h"
#include "attention/ops.h"
#include "common/copies.h"
#include "common/views.h"

namespace tilewave::binding {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Traced through, usable_copy() would send the whole gradient of an expanded input to one slice.
struct UsableCopy : torch::autograd::Function<UsableCopy> {
  static constexpr bool is_traceable = true;  // NOLINT(readability-identifier-naming)

  static at::Tensor forward(AutogradContext* context, const at::Tensor& tensor) {
    context->saved_data["columns"] = tensor.size(3);
    return usable_copy(tensor);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {grads[0].slice_symint(3, 0, context->saved_data["columns"].toSymInt())};
  }
};

bool needs_copy(const at::Tensor& tensor) { return !is_usable(view_of("an input", tensor)); }

at::Tensor staged(const at::Tensor& tensor) {
  return needs_copy(tensor) ? UsableCopy::apply(tensor) : tensor;
}

bool gains_from_staging(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  // A traced tensor has no address yet.
  return torch::autograd::compute_requires_grad(q, k, v, mask) && !at::isTensorSubclassLike(q) &&
         !at::isTensorSubclassLike(k) && !at::isTensorSubclassLike(v) &&
         (needs_copy(q) || needs_copy(k) || needs_copy(v));
}

}  // namespace

Saved stage_and_attend(const Operands& operands) {
  if (!gains_from_staging(operands)) return attention_op(operands);
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  Saved saved = attention_op(
      {staged(q), staged(k), staged(v), mask, dropout_p, causal, scale_of(operands), extras});
  const std::int64_t value_dim = v.size(3);
  if (saved.out.size(3) != value_dim) {
    saved.out = empty_in_order_of(q, value_dim).copy_(saved.out.slice(3, 0, value_dim));
  }
  return saved;
}

}  // namespace tilewave::binding
