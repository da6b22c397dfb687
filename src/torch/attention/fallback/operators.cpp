// tilewave::_fallback and its backward. As operators they hide their loop over blocks from a trace,
// and autograd keeps only their inputs.
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "attention/allocation.h"
#include "attention/fallback/query_blocks.h"
#include "attention/fallback/unfused.h"
#include "attention/ops.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

Saved empty_results(const Operands& operands, const at::Tensor& /*seed*/) {
  const at::Tensor& q = operands.q;
  const at::Tensor lse = no_lse(q);
  return {.out = empty_in_order_of(q, operands.v.sym_size(3)),
          .lse = operands.extras.differentiable_lse
                     ? at::empty_symint(q.sym_sizes().slice(0, 3), lse.options())
                     : lse,
          .dropout_state = {}};
}

Gradients empty_fallback_gradients(const Operands& operands, const Saved& /*saved*/,
                                   const Upstream& /*upstream*/, bool mask_needs_grad) {
  return with_placeholders(empty_gradients(operands, mask_needs_grad));
}

// Compiled code asserts the strides of the empty results, so the real ones are copied into those.
Saved run_fallback(const Operands& operands, const at::Tensor& seed) {
  const HandBackScope scope;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_grad;
  const Saved found = forward_in_blocks(operands, seed);
  Saved results = empty_results(operands, seed);
  results.out.copy_(found.out);
  results.lse.copy_(found.lse);
  return results;
}

Gradients run_fallback_backward(const Operands& operands, const Saved& saved,
                                const Upstream& upstream, bool mask_needs_grad) {
  const HandBackScope scope;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_grad;
  const Gradients sums =
      backward_in_blocks(operands, saved.dropout_state, upstream, mask_needs_grad);
  const Gradients grads = empty_gradients(operands, mask_needs_grad);
  for (const auto part :
       {&Gradients::q, &Gradients::k, &Gradients::v, &Gradients::mask, &Gradients::sinks}) {
    if ((grads.*part).defined()) (grads.*part).copy_(sums.*part);
  }
  return with_placeholders(grads);
}

}  // namespace

TORCH_LIBRARY_IMPL(tilewave, CompositeExplicitAutograd, library) {
  library.impl("_fallback", TORCH_FN(Kernels::fallback<run_fallback>));
  library.impl("_fallback_backward", TORCH_FN(Kernels::backward<run_fallback_backward>));
}

TORCH_LIBRARY_IMPL(tilewave, Meta, library) {
  library.impl("_fallback", TORCH_FN(Kernels::fallback<empty_results>));
  library.impl("_fallback_backward", TORCH_FN(Kernels::backward<empty_fallback_gradients>));
}

}  // namespace tilewave::binding
