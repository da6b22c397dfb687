#include "attention/second_derivative.h"

#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "attention/fallback/query_blocks.h"
#include "attention/kept_mask.h"
#include "attention/ops.h"
#include "common/differentiate.h"
#include "common/stats.h"

namespace tilewave::binding {
namespace {

// Which weights the forward pass kept. The backward kernel tells: with equal scores, a positive
// grad_out v^T and an `out` of 0, the gradient of a score is positive if it is kept and 0 if not.
at::Tensor kept_weights(const Operands& operands, const Saved& saved) {
  TORCH_CHECK_NOT_IMPLEMENTED(!operands.extras.q_starts,
                              "attention: packed sequences with dropout have no second derivative");
  const at::NoGradGuard no_grad;
  const at::Tensor q = at::zeros_like(operands.q);
  const at::Tensor k = at::zeros_like(operands.k);
  const at::Tensor v = at::ones_like(operands.v);
  const std::optional<at::Tensor> bias =
      at::zeros({}, saved.lse.options()).expand({q.size(0), q.size(1), q.size(2), k.size(2)});
  const Saved uniform{.out = at::zeros_like(saved.out),
                      .lse = at::full_like(saved.lse, std::log(static_cast<double>(k.size(2)))),
                      .dropout_state = saved.dropout_state};
  const Operands probe{q, k, v, bias, operands.dropout_p, /*causal=*/false, operands.scale};
  return backward_op(Engine::kKernels, probe, uniform, {at::ones_like(saved.out)},
                     /*mask_needs_grad=*/true)
      .mask.gt(0);
}

// An alias keeps gradients apart when one tensor is passed twice, or one is made from another.
at::Tensor as_variable(const at::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return tensor.requires_grad() ? tensor.alias() : tensor.detach().requires_grad_();
}

}  // namespace

std::vector<at::Tensor> second_derivative(Engine engine, const Operands& operands,
                                          const Saved& saved, const Upstream& upstream,
                                          const Gradients& of_gradients) {
  const bool was_served = engine == Engine::kKernels;
  if (was_served) count_handed_back(Pass::kBackward, "second derivative", upstream.out.is_cuda());
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_grad(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  const at::Tensor none;
  Tensors inputs{as_variable(operands.q), as_variable(operands.k), as_variable(operands.v),
                 as_variable(of_gradients.mask.defined() ? operands.mask.value_or(none) : none),
                 as_variable(operands.extras.sinks.value_or(none))};
  std::optional<at::Tensor> mask = inputs[3].defined() ? inputs[3] : operands.mask;
  if (mask && is_summary(*mask))
    mask = mask_of_summary(*mask, operands.q.size(2), operands.k.size(2));
  Operands variables{inputs[0],          inputs[1],       inputs[2],      mask,
                     operands.dropout_p, operands.causal, operands.scale, operands.extras};
  variables.extras.sinks = if_defined(inputs[4]);
  variables.extras.differentiable_lse = upstream.lse.defined();
  const Saved results = differentiable_attention(variables, was_served && operands.dropout_p != 0
                                                                ? kept_weights(operands, saved)
                                                                : saved.dropout_state);

  const Tensors weights{as_variable(upstream.out), as_variable(upstream.lse)};
  const Tensors grads =
      differentiate({results.out, results.lse}, weights, inputs, /*create_graph=*/true);
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  const auto& [q, k, v, of_mask, sinks] = of_gradients;
  return differentiate(grads, {q, k, v, of_mask, sinks}, inputs, create_graph);
}

}  // namespace tilewave::binding
