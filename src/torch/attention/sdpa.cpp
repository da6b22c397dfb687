// The two entries with the signature of scaled_dot_product_attention: tilewave's own function, and
// the override of PyTorch's. Each sends a call to tilewave::attention or hands it back.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include <array>

#include "attention/call.h"
#include "attention/compiler.h"
#include "attention/fold.h"
#include "attention/stock_mask.h"
#include "attention/transforms.h"
#include "common/stats.h"
#include "meter/attention_scope.h"
#include "override/backend_restriction.h"
#include "override/overrides.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

constexpr std::array kCompositeKeys{c10::DispatchKey::CompositeImplicitAutograd,
                                    c10::DispatchKey::FuncTorchBatchedDecomposition};

// PyTorch's function, for a call that a trace or a transform keeps from the kernels. Its kernels on
// CUDA need the help of additive_mask(). And under vmap their rule takes the mask to be mapped
// along with the query, and to have its batch.
template <typename Function>
at::Tensor pass_with_stock_mask(const Call& call, Function& function) {
  if (call.mask() == nullptr || !call.query.is_cuda() || why_invalid(call) ||
      call.any_tensor([](const at::Tensor& t) { return t.is_nested(); })) {
    return call.pass_to(function);
  }
  at::Tensor q = call.query;
  at::Tensor mask = additive_mask(*call.mask(), q);
  if (is_under("Vmap") && has_kernel_shapes(call)) {
    q = q.add(mask.new_zeros({}));
    mask = mask.add(q.new_zeros_symint({q.sym_size(0), 1, 1, 1}))
               .add(call.key.new_zeros({}))
               .add(call.value.new_zeros({}));
  }
  return call.with(q, call.key, call.value, mask).pass_to(function);
}

at::Tensor call_direct_function(const Call& call);

at::Tensor route_direct_call(const Call& call) {
  if (const auto problem = why_invalid(call)) {
    C10_THROW_ERROR(ValueError, "scaled_dot_product_attention: " + *problem);
  }
  note_own_trace();
  if (is_mapped(call)) return attend_mapped(call, call_direct_function);
  const std::optional<std::string> reason = why_not_own_op(call);
  if (!reason) return serve(call);
  count_direct_hand_back(call.query, *reason);
  const HandBackScope scope;
  return pass_with_stock_mask(call, at::scaled_dot_product_attention);
}

// Such a call leaves no work to hand back. Asking puts no guard on symbolic sizes.
bool is_empty(const Call& call) {
  return call.any_tensor([](const at::Tensor& t) { return t.sym_numel().maybe_as_int() == 0; });
}

// Subclasses, dispatch modes and tracing must see the operators that they know, so a traced graph
// runs with and without tilewave. Their calls reach us at the fused operators.
at::Tensor route_traced_call(const Call& call) {
  // Our override of the efficient operator serves what the allowed backends refuse, such as
  // float32.
  std::optional<LiftedRestriction> lifted;
  if (call.query.is_cuda() && restriction_leaves_no_kernel(call) && !why_invalid(call) &&
      !why_not_served(call)) {
    lifted.emplace();
  }
  at::Tensor out = pass_with_stock_mask(call, at::native::scaled_dot_product_attention);
  if (!is_empty(call) && goes_unfused(call)) {
    count_handed_back(Pass::kForward, why_not_served(call).value_or("unfused in a trace"),
                      /*on_cuda=*/true);
  }
  return out;
}

// Whether a graph that was traced under disable() could give this call a wrong result.
bool is_changed_by_switch(const Call& call) {
  return call.dropout_p != 0 || (call.mask() != nullptr && call.query.is_cuda() &&
                                 (call.mask()->scalar_type() == at::kBool || is_under("Vmap")));
}

at::Tensor route_pytorch_call(const Call& call) {
  auto& stock = at::native::scaled_dot_product_attention;
  if (is_changed_by_switch(call)) note_switched_trace();
  if (!is_enabled() || only_math_is_allowed()) return call.pass_to(stock);
  if (call.query.is_cuda() && is_mapped(call) && !why_invalid(call)) {
    return attend_mapped(
        call, [](const Call& whole) { return whole.pass_to(at::scaled_dot_product_attention); });
  }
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

at::Tensor call_direct_function(const Call& call) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("tilewave::scaled_dot_product_attention", "")
                             .typed<decltype(entry<route_direct_call>)>();
  return op.call(call.query, call.key, call.value, call.attn_mask, call.dropout_p, call.is_causal,
                 call.scale, call.enable_gqa);
}

// For a direct call that Python passes to PyTorch. If the overrides are on, they decide instead,
// but a jagged tensor reaches them only on CUDA.
void count_subclass_call(const std::string& reason, bool on_cuda) {
  if (!is_enabled() || (reason == "nested tensor" && !on_cuda)) {
    count_handed_back(Pass::kForward, reason, on_cuda);
  }
}

}  // namespace

// At the first key the override runs after autocast, in grad mode and in inference mode alike, and
// export still decomposes the operator. The others are vmap's.
void override_composite(torch::Library& aten) {
  const auto override_at = [&](c10::DispatchKey key) {
    aten.impl("scaled_dot_product_attention", key, TORCH_FN(entry<route_pytorch_call>));
  };
  for (const c10::DispatchKey key : kCompositeKeys) override_at(key);
  override_at(c10::DispatchKey::FuncTorchVmapMode);
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p, bool is_causal, float? scale, bool enable_gqa) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : kCompositeKeys) {
    library.impl("scaled_dot_product_attention", key, TORCH_FN(entry<route_direct_call>));
  }
  library.def("_count_subclass_call", &count_subclass_call);
}

}  // namespace tilewave::binding
