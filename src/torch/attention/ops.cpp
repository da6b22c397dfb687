#include "attention/ops.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <utility>

#include "attention/allocation.h"
#include "attention/call.h"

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
  const Gradients grads = empty_gradients(operands, mask_needs_grad);
  if constexpr (kKernel == Kernel::kReal) launch_backward(operands, saved, upstream, grads);
  return with_placeholders(grads);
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

Saved fallback_op(const Operands& operands, const at::Tensor& seed) {
  static const auto op = find_op<decltype(Kernels::fallback<fallback_op>)>("tilewave::_fallback");
  auto [out, lse] = std::apply(
      [&](const auto&... extras) {
        return op.call(operands.q, operands.k, operands.v, operands.mask, operands.dropout_p,
                       operands.causal, operands.scale, if_defined(seed), extras...);
      },
      operands.extras.members());
  return {std::move(out), std::move(lse), seed};
}

Gradients backward_op(Engine engine, const Operands& operands, const Saved& saved,
                      const Upstream& upstream, bool mask_needs_grad) {
  using Signature = decltype(Kernels::backward<run_backward<Kernel::kReal>>);
  static const auto of_kernels = find_op<Signature>("tilewave::attention_backward");
  static const auto of_fallback = find_op<Signature>("tilewave::_fallback_backward");
  const auto& op = engine == Engine::kKernels ? of_kernels : of_fallback;
  auto [grad_q, grad_k, grad_v, grad_mask, grad_sinks] = std::apply(
      [&](const auto&... extras) {
        return op.call(upstream.out, operands.q, operands.k, operands.v, operands.mask,
                       if_defined(saved.out), if_defined(saved.lse),
                       if_defined(saved.dropout_state), operands.dropout_p, operands.causal,
                       operands.scale, mask_needs_grad, if_defined(upstream.lse), extras...);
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
      c10::str(
          "_fallback(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, bool causal, "
          "float? scale, Tensor? seed, ",
          kExtrasSchema, ") -> (Tensor out, Tensor lse)")
          .c_str(),
      {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
  for (const char* name : {"attention_backward", "_fallback_backward"}) {
    library.def(
        c10::str(name,
                 "(Tensor grad_out, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? out, "
                 "Tensor? lse, Tensor? dropout_state, float dropout_p, bool causal, float? scale, "
                 "bool mask_needs_grad, Tensor? grad_lse=None, ",
                 kExtrasSchema,
                 ") -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, "
                 "Tensor grad_sinks)")
            .c_str(),
        {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides,
         at::Tag::nondeterministic_bitwise});
  }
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
