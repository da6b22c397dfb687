#include "attention/autograd/second_derivative.h"

#include <ATen/ops/full.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <cmath>

#include "attention/counts.h"
#include "attention/fallback/query_blocks.h"
#include "attention/masks.h"
#include "attention/ops.h"
#include "common/differentiate.h"

namespace tilewave::binding {
namespace {

// Which weights the forward pass kept. The backward kernel tells: with equal scores, a positive
// grad_out v^T and an `out` of 0, the gradient of a score is positive if it is kept and 0 if not.
at::Tensor kept_weights(const Call& call, const Saved& saved) {
  TORCH_CHECK_NOT_IMPLEMENTED(!call.is_packed(),
                              "attention: packed sequences with dropout have no second derivative");
  const at::NoGradGuard no_grad;
  const at::Tensor q = at::zeros_like(call.q);
  const at::Tensor k = at::zeros_like(call.k);
  const at::Tensor v = at::ones_like(call.v);
  const at::TensorOptions floats = q.options().dtype(at::kFloat);
  const at::Tensor bias =
      at::zeros({}, floats).expand({q.size(0), q.size(1), q.size(2), k.size(2)});
  const Saved uniform{
      .out = at::zeros_like(saved.out),
      .lse = at::full(q.sizes().slice(0, 3), std::log(static_cast<double>(k.size(2))), floats),
      .state = saved.state.slice(0, 0, dropout_words(call))};
  const Call probe{q, k, v, bias, call.dropout_p, /*causal=*/false, call.scale};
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

std::vector<at::Tensor> second_derivative(Engine engine, const Call& call, const Saved& saved,
                                          const Upstream& upstream, const Inputs& of_gradients) {
  const bool was_served = engine == Engine::kKernels;
  if (was_served) count_handed_back(Pass::kBackward, "second derivative", upstream.out.is_cuda());
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_grad(true);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);

  Call variables = call;
  for (at::Tensor* input : {&variables.q, &variables.k, &variables.v, &variables.sinks}) {
    *input = as_variable(*input);
  }
  Inputs wanted = variables.inputs();
  wanted.mask = of_gradients.mask.defined() ? as_variable(call.mask) : at::Tensor();
  if (wanted.mask.defined()) {
    variables.mask = wanted.mask;
  } else if (call.mask.defined() && is_summary(call.mask)) {
    variables.mask = mask_of_summary(call.mask, call.q.size(2), call.k.size(2));
  }
  variables.differentiable_lse = upstream.lse.defined();
  const Saved results = differentiable_attention(
      variables, was_served && call.dropout_p != 0 ? kept_weights(call, saved) : saved.state);

  Tensors inputs = wanted.list();
  const Tensors weights{as_variable(upstream.out), as_variable(upstream.lse)};
  const Tensors grads =
      differentiate({results.out, results.lse}, weights, inputs, /*create_graph=*/true);
  inputs.insert(inputs.end(), weights.begin(), weights.end());
  return differentiate(grads, of_gradients.list(), inputs, create_graph);
}

}  // namespace tilewave::binding
