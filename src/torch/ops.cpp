#include "ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <utility>

#include "allocation.h"
#include "call.h"

namespace tilewave::binding {
namespace {

// A fake kernel is the real one without the launch, so their strides cannot disagree.
enum class Kernel : bool { kFake, kReal };

template <Kernel kKernel>
Saved run_forward(const Operands& operands) {
  const at::Tensor& q = operands.q;
  Saved results{.out = empty_in_order_of(q, operands.v.sym_size(-1)),
                .lse = empty_lse(q),
                .dropout_state = operands.dropout_p != 0 ? empty_dropout_state(q) : at::Tensor()};
  if constexpr (kKernel == Kernel::kReal) launch_forward(operands, results);
  return results;
}

template <Kernel kKernel>
Gradients run_backward(const Operands& operands, const Saved& saved, const Upstream& upstream,
                       bool mask_needs_grad) {
  const std::optional<at::Tensor>& mask = operands.mask;
  const std::optional<at::Tensor>& sinks = operands.extras.sinks;
  Gradients grads{
      .q = empty_in_order_of(operands.q),
      .k = empty_in_order_of(operands.k),
      .v = empty_in_order_of(operands.v),
      .mask = mask && mask_needs_grad ? at::empty_symint(mask->sym_sizes(), mask->options())
                                      : at::Tensor(),
      .sinks = sinks ? at::empty_symint(sinks->sym_sizes(), sinks->options()) : at::Tensor()};
  if constexpr (kKernel == Kernel::kReal) launch_backward(operands, saved, upstream, grads);
  for (at::Tensor* optional : {&grads.mask, &grads.sinks}) {
    if (!optional->defined()) *optional = at::empty({0}, operands.q.options());
  }
  return grads;
}

template <typename Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace

Saved attention_op(const Operands& operands) {
  static const auto op = find_op<decltype(Kernels::forward<attention_op>)>("tilewave::attention");
  // The compiler merges calls with equal arguments, random or not, but never two new tensors.
  std::optional<at::Tensor> tag;
  if (operands.dropout_p != 0 && is_traced(operands.q)) tag = at::empty({0}, operands.q.options());
  auto [out, lse, dropout_state] = std::apply(
      [&](const auto&... extras) {
        return op.call(operands.q, operands.k, operands.v, operands.mask, operands.dropout_p,
                       operands.causal, operands.scale, tag, extras...);
      },
      operands.extras.members());
  return {std::move(out), std::move(lse), dropout_state.value_or(at::Tensor())};
}

Gradients attention_backward_op(const Operands& operands, const Saved& saved,
                                const Upstream& upstream, bool mask_needs_grad) {
  static const auto op =
      find_op<decltype(Kernels::backward<attention_backward_op>)>("tilewave::attention_backward");
  auto [grad_q, grad_k, grad_v, grad_mask, grad_sinks] = std::apply(
      [&](const auto&... extras) {
        return op.call(upstream.out, operands.q, operands.k, operands.v, operands.mask, saved.out,
                       saved.lse, if_defined(saved.dropout_state), operands.dropout_p,
                       operands.causal, operands.scale, mask_needs_grad, if_defined(upstream.lse),
                       extras...);
      },
      operands.extras.members());
  return {std::move(grad_q), std::move(grad_k), std::move(grad_v), std::move(grad_mask),
          std::move(grad_sinks)};
}

TORCH_LIBRARY(tilewave, library) {
  library.def(
      c10::str(
          "attention(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool causal, "
          "float? scale, Tensor? tag=None, ",
          kExtrasSchema, ") -> (Tensor out, Tensor lse, Tensor? dropout_state)")
          .c_str(),
      {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides, at::Tag::nondeterministic_seeded});
  library.def(
      c10::str("attention_backward(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor? mask, "
               "Tensor out, Tensor lse, Tensor? dropout_state, float dropout_p, bool causal, "
               "float? scale, bool mask_needs_grad, Tensor? grad_lse=None, ",
               kExtrasSchema,
               ") -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, "
               "Tensor grad_sinks)")
          .c_str(),
      {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides,
       at::Tag::nondeterministic_bitwise});
}

TORCH_LIBRARY_IMPL(tilewave, CUDA, library) {
  library.impl("attention", TORCH_FN(Kernels::forward<run_forward<Kernel::kReal>>));
  library.impl("attention_backward", TORCH_FN(Kernels::backward<run_backward<Kernel::kReal>>));
}

TORCH_LIBRARY_IMPL(tilewave, Meta, library) {
  library.impl("attention", TORCH_FN(Kernels::forward<run_forward<Kernel::kFake>>));
  library.impl("attention_backward", TORCH_FN(Kernels::backward<run_backward<Kernel::kFake>>));
}

}  // namespace tilewave::binding
