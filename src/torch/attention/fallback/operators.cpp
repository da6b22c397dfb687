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

Saved empty_results(const Call& call, const at::Tensor& /*seed*/) {
  const at::Tensor lse = no_lse(call.q);
  return {empty_in_order_of(call.q, call.v.sym_size(3)),
          call.differentiable_lse ? at::empty_symint(call.q.sym_sizes().slice(0, 3), lse.options())
                                  : lse};
}

Inputs empty_fallback_gradients(const Call& call, const Saved& /*saved*/,
                                const Upstream& /*upstream*/, bool mask_needs_grad) {
  return with_placeholders(empty_gradients(call, mask_needs_grad));
}

// Compiled code asserts the strides of the empty results, so the real ones are copied into those.
Saved run_fallback(const Call& call, const at::Tensor& seed) {
  const HandBackScope scope;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_grad;
  const Saved found = forward_in_blocks(call, seed);
  Saved results = empty_results(call, seed);
  results.out.copy_(found.out);
  results.lse.copy_(found.lse);
  return results;
}

Inputs run_fallback_backward(const Call& call, const Saved& saved, const Upstream& upstream,
                             bool mask_needs_grad) {
  const HandBackScope scope;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoGradGuard no_grad;
  const Inputs sums = backward_in_blocks(call, saved.state, upstream, mask_needs_grad);
  const Inputs grads = empty_gradients(call, mask_needs_grad);
  for (const auto part : {&Inputs::q, &Inputs::k, &Inputs::v, &Inputs::mask, &Inputs::sinks}) {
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
