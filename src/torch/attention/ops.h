// tilewave's own operators, called through the dispatcher so that tracing sees them. They take the
// shapes of the core. tilewave::attention runs the kernels, and never hands a call back.
// tilewave::_fallback runs PyTorch's operators on any call.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "attention/launch.h"

namespace tilewave::binding {

// What tilewave::attention returns: out, lse and, with dropout, its state.
using ForwardTuple = std::tuple<at::Tensor, at::Tensor, std::optional<at::Tensor>>;

// What tilewave::attention_backward returns. None is optional, or vmap could not loop over it.
using BackwardTuple = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// tilewave::attention. It is differentiable in `out`, and on request in `lse`.
Saved attention_op(const Operands& operands);

// tilewave::_fallback. With dropout it takes an int64 seed, which becomes its `dropout_state`.
Saved fallback_op(const Operands& operands, const at::Tensor& seed);

enum class Engine : bool { kKernels, kFallback };

// The backward operator of either. The result has a `mask` and `sinks` in any case, which are empty
// unless wanted. The fallback needs neither `out` nor `lse`.
Gradients backward_op(Engine engine, const Operands& operands, const Saved& saved,
                      const Upstream& upstream, bool mask_needs_grad);

// The members of Extras, as the last arguments of a schema.
inline constexpr const char* kExtrasSchema =
    "int? window_size_left=None, int? window_size_right=None, bool bottom_right=False, "
    "float softcap=0., Tensor? sinks=None, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
    "bool deterministic=False, bool differentiable_lse=False";

// Kernels with the operators' signatures, which gather their arguments and call `kRun`.
template <typename... Extra>
struct KernelsEndingIn {
  template <Saved (*kRun)(const Operands&)>
  static ForwardTuple forward(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                              const std::optional<at::Tensor>& mask, double dropout_p, bool causal,
                              std::optional<double> scale, const std::optional<at::Tensor>& /*tag*/,
                              Extra... extras) {
    Saved saved = kRun({q, k, v, mask, dropout_p, causal, scale, {extras...}});
    return {std::move(saved.out), std::move(saved.lse), if_defined(saved.dropout_state)};
  }

  template <Gradients (*kRun)(const Operands&, const Saved&, const Upstream&, bool)>
  static BackwardTuple backward(const at::Tensor& grad_out, const at::Tensor& q,
                                const at::Tensor& k, const at::Tensor& v,
                                const std::optional<at::Tensor>& mask,
                                const std::optional<at::Tensor>& out,
                                const std::optional<at::Tensor>& lse,
                                const std::optional<at::Tensor>& dropout_state, double dropout_p,
                                bool causal, std::optional<double> scale, bool mask_needs_grad,
                                const std::optional<at::Tensor>& grad_lse, Extra... extras) {
    Gradients grads = kRun({q, k, v, mask, dropout_p, causal, scale, {extras...}},
                           {out.value_or(at::Tensor()), lse.value_or(at::Tensor()),
                            dropout_state.value_or(at::Tensor())},
                           {grad_out, grad_lse.value_or(at::Tensor())}, mask_needs_grad);
    return {std::move(grads.q), std::move(grads.k), std::move(grads.v), std::move(grads.mask),
            std::move(grads.sinks)};
  }

  template <Saved (*kRun)(const Operands&, const at::Tensor&)>
  static std::tuple<at::Tensor, at::Tensor> fallback(
      const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
      const std::optional<at::Tensor>& mask, double dropout_p, bool causal,
      std::optional<double> scale, const std::optional<at::Tensor>& seed, Extra... extras) {
    Saved saved =
        kRun({q, k, v, mask, dropout_p, causal, scale, {extras...}}, seed.value_or(at::Tensor()));
    return {std::move(saved.out), std::move(saved.lse)};
  }

  // That of tilewave::attend, which is behind tilewave.attention().
  template <Saved (*kRun)(const Operands&)>
  static std::tuple<at::Tensor, at::Tensor> attend(const at::Tensor& q, const at::Tensor& k,
                                                   const at::Tensor& v,
                                                   const std::optional<at::Tensor>& mask,
                                                   double dropout_p, bool causal,
                                                   std::optional<double> scale, Extra... extras) {
    Saved saved = kRun({q, k, v, mask, dropout_p, causal, scale, {extras...}});
    return {std::move(saved.out), std::move(saved.lse)};
  }
};

using Kernels =
    KernelsEndingIn<std::optional<std::int64_t>, std::optional<std::int64_t>, bool, double,
                    const std::optional<at::Tensor>&, const std::optional<at::Tensor>&,
                    const std::optional<at::Tensor>&, bool, bool>;

}  // namespace tilewave::binding
