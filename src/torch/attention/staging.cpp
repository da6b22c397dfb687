#include "attention/staging.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cstdint>

#include "attention/allocation.h"
#include "attention/ops.h"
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

bool needs_copy(const at::Tensor& tensor) {
  return !is_usable(view_of("attention", "an input", tensor));
}

bool gains_from_staging(const Call& call) {
  // A traced tensor has no address yet.
  return call.needs_backward() && !at::isTensorSubclassLike(call.q) &&
         !at::isTensorSubclassLike(call.k) && !at::isTensorSubclassLike(call.v) &&
         (needs_copy(call.q) || needs_copy(call.k) || needs_copy(call.v));
}

}  // namespace

Saved stage_and_attend(const Call& call) {
  if (!gains_from_staging(call)) return forward_op(Engine::kKernels, call);
  Call staged = call;
  staged.scale = call.scale_or_default();
  for (at::Tensor* input : {&staged.q, &staged.k, &staged.v}) {
    if (needs_copy(*input)) *input = UsableCopy::apply(*input);
  }
  Saved saved = forward_op(Engine::kKernels, staged);
  const std::int64_t value_dim = call.v.size(3);
  if (saved.out.size(3) != value_dim) {
    saved.out = empty_in_order_of(call.q, value_dim).copy_(saved.out.slice(3, 0, value_dim));
  }
  return saved;
}

}  // namespace tilewave::binding
