// The two entries with the signature of scaled_dot_product_attention: tilewave's own function, and
// the override of PyTorch's. Each sends a call to tilewave::attention or hands it back.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include "call.h"
#include "fold.h"
#include "meter/attention_scope.h"
#include "overrides.h"
#include "pins.h"
#include "stats.h"
#include "switch.h"

namespace tilewave::binding {
namespace {

at::Tensor route_direct_call(const Call& call) {
  if (const auto problem = why_invalid(call)) {
    C10_THROW_ERROR(ValueError, "scaled_dot_product_attention: " + *problem);
  }
  const std::optional<std::string> reason = why_not_own_op(call);
  if (!reason) return serve(call);
  count_direct_hand_back(call.query, *reason);
  const HandBackScope scope;
  return call.pass_to(at::scaled_dot_product_attention);
}

// Such a call leaves no work to hand back. Asking puts no guard on symbolic sizes.
bool is_empty(const Call& call) {
  return call.any_tensor([](const at::Tensor& t) { return t.sym_numel().maybe_as_int() == 0; });
}

// Subclasses, dispatch modes and tracing must see the operators that they know, so a traced graph
// runs with and without tilewave. Their calls reach us at the fused operators.
at::Tensor route_traced_call(const Call& call) {
  // Our override of the efficient operator serves what the pinned backends refuse, such as float32.
  std::optional<LiftedPin> lifted;
  if (call.query.is_cuda() && pin_leaves_no_kernel(call) && !why_invalid(call) &&
      !why_not_served(call)) {
    lifted.emplace();
  }
  at::Tensor out = call.pass_to(at::native::scaled_dot_product_attention);
  if (!is_empty(call) && goes_unfused(call)) {
    count_handed_back(Pass::kForward, why_not_served(call).value_or("unfused in a trace"),
                      /*on_cuda=*/true);
  }
  return out;
}

at::Tensor route_pytorch_call(const Call& call) {
  auto& stock = at::native::scaled_dot_product_attention;
  if (!is_enabled() || only_math_is_allowed()) return call.pass_to(stock);
  if (call.any_tensor(at::isTensorSubclassLike)) return route_traced_call(call);
  // Invalid arguments get PyTorch's own error, even in strict mode.
  if (!why_invalid(call)) {
    const std::optional<std::string> reason = why_not_own_op(call);
    if (!reason) return serve(call);
    count_handed_back(Pass::kForward, *reason, call.query.is_cuda());
  }
  const HandBackScope scope;
  return call.pass_to(stock);
}

template <at::Tensor (*kRoute)(const Call&)>
at::Tensor entry(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                 const std::optional<at::Tensor>& attn_mask, double dropout_p, bool is_causal,
                 std::optional<double> scale, bool enable_gqa) {
  const Call call{.query = query,
                  .key = key,
                  .value = value,
                  .attn_mask = attn_mask,
                  .dropout_p = dropout_p,
                  .is_causal = is_causal,
                  .scale = scale,
                  .enable_gqa = enable_gqa};
  const meter::AttentionScope scope(call);
  return kRoute(call);
}

// For a direct call that Python passes to PyTorch. If the overrides are on, they decide instead,
// but a jagged tensor reaches them only on CUDA.
void count_subclass_call(const std::string& reason, bool on_cuda) {
  if (!is_enabled() || (reason == "nested tensor" && !on_cuda)) {
    count_handed_back(Pass::kForward, reason, on_cuda);
  }
}

}  // namespace

// At this key the override runs after autocast, in grad mode and in inference mode alike, and
// export still decomposes the operator.
void override_composite(torch::Library& aten) {
  aten.impl("scaled_dot_product_attention", c10::DispatchKey::CompositeImplicitAutograd,
            TORCH_FN(entry<route_pytorch_call>));
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p, bool is_causal, float? scale, bool enable_gqa) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl("scaled_dot_product_attention", key, TORCH_FN(entry<route_direct_call>));
  }
  library.def("_count_subclass_call", &count_subclass_call);
}

}  // namespace tilewave::binding
