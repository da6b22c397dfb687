// The two entries with the signature of scaled_dot_product_attention: tilewave's own function, and
// the override of PyTorch's. Each sends a call to tilewave::attention or hands it back.
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <torch/library.h>

#include "attention/check.h"
#include "attention/compiler.h"
#include "attention/counts.h"
#include "attention/fallback/fallback.h"
#include "attention/fallback/fused.h"
#include "attention/fold.h"
#include "attention/masks.h"
#include "attention/ops.h"
#include "attention/transforms.h"
#include "common/autocast.h"
#include "override/backend_restriction.h"
#include "override/overrides.h"
#include "override/switch.h"

namespace tilewave::binding {
namespace {

// PyTorch's function, for a call that a trace or a transform keeps from the kernels. Its kernels on
// CUDA need the help of additive_mask(). And under vmap their rule takes the mask to be mapped
// along with the query, and to have its batch.
template <typename Function>
at::Tensor pass_with_stock_mask(const Call& call, Function& function) {
  if (!call.mask.defined() || !call.q.is_cuda() || why_invalid(call) ||
      call.any_input([](const at::Tensor& t) { return t.is_nested(); })) {
    return call.pass_to(function);
  }
  Call stock = call;
  stock.mask = additive_mask(call.mask, call.q);
  if (is_under("Vmap") && has_kernel_shapes(call)) {
    stock.q = call.q.add(stock.mask.new_zeros({}));
    stock.mask = stock.mask.add(stock.q.new_zeros_symint({call.q.sym_size(0), 1, 1, 1}))
                     .add(call.k.new_zeros({}))
                     .add(call.v.new_zeros({}));
  }
  return stock.pass_to(function);
}

// A call with causal_lower_right(), as one with that mask.
Call with_causal_mask(Call call) {
  const c10::SymInt q_len = call.q.sym_size(2), kv_len = call.k.sym_size(2);
  const auto positions = [&](const c10::SymInt& length) {
    return at::arange(length, call.q.options().dtype(at::kLong)).sub(length);
  };
  call.mask = positions(q_len).unsqueeze(1).ge(positions(kv_len));
  call.causal = call.bottom_right = false;
  return call;
}

at::Tensor call_direct_function(const Call& call);

at::Tensor route_direct_call(const Call& call) {
  if (const Problem problem = why_invalid(call)) {
    C10_THROW_ERROR(ValueError, "scaled_dot_product_attention: " + *problem);
  }
  note_own_trace();
  if (call.bottom_right && is_under_a_transform()) return route_direct_call(with_causal_mask(call));
  if (is_in_vmap()) return attend_mapped(call, call_direct_function);
  const Problem reason = why_not_own_op(call);
  if (!reason) return serve(call);
  count_direct_hand_back(call.q, call.bottom_right ? "bottom-right causal mask" : *reason);
  const HandBackScope scope;
  if (!call.bottom_right) return pass_with_stock_mask(call, at::scaled_dot_product_attention);
  if (has_fused_options(call)) return fallback_attention(call).out;
  return pass_with_stock_mask(with_causal_mask(call), at::scaled_dot_product_attention);
}

// Such a call leaves no work to hand back. Asking puts no guard on symbolic sizes.
bool is_empty(const Call& call) {
  return call.any_input([](const at::Tensor& t) { return t.sym_numel().maybe_as_int() == 0; });
}

// Subclasses, dispatch modes and torch.export must see the operators that they know, so an exported
// graph runs with and without tilewave. Their calls reach us at the fused operators.
at::Tensor route_traced_call(const Call& call) {
  // Our override of the efficient operator serves what the allowed backends refuse, such as
  // float32.
  std::optional<LiftedRestriction> lifted;
  if (call.q.is_cuda() && restriction_leaves_no_kernel(call) && !why_invalid(call) &&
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

// Whether PyTorch's operators would keep this call from the kernels, or make it dearer: they turn a
// boolean mask into an additive one, and expand a learned bias.
bool needs_own_op(const Call& call) {
  if (why_invalid(call) || why_not_own_op(call)) return false;
  const at::Tensor& mask = call.mask;
  const bool has_dear_mask =
      mask.defined() && (mask.scalar_type() == at::kBool || mask.requires_grad());
  // A selective checkpoint's policy names PyTorch's operators, so it gets those where they serve.
  return call.dropout_p != 0 || (has_dear_mask && !has_users_mode()) || !has_kernel_shapes(call) ||
         goes_unfused(call);
}

// Whether a graph that is traced under enable() may differ from one traced under disable().
bool is_changed_by_switch(const Call& call) {
  if (call.dropout_p != 0) return true;
  if (!call.q.is_cuda() || !is_faking()) return false;
  return (call.mask.defined() && (call.mask.scalar_type() == at::kBool || is_under("Vmap"))) ||
         needs_own_op(call);
}

at::Tensor route_pytorch_call(const Call& call) {
  auto& stock = at::native::scaled_dot_product_attention;
  if (is_changed_by_switch(call)) note_switched_trace();
  if (!is_enabled() || only_math_is_allowed()) return call.pass_to(stock);
  if (call.q.is_cuda() && is_in_vmap() && !why_invalid(call)) {
    return attend_mapped(
        call, [](const Call& whole) { return whole.pass_to(at::scaled_dot_product_attention); });
  }
  if (call.any_input(at::isTensorSubclassLike)) {
    const bool takes_own_op = is_faking() && needs_own_op(call) && is_being_compiled(call);
    return takes_own_op ? serve(call) : route_traced_call(call);
  }
  // Invalid arguments get PyTorch's own error, even in strict mode.
  if (!why_invalid(call)) {
    const Problem reason = why_not_own_op(call);
    if (!reason) return serve(call);
    count_handed_back(Pass::kForward, *reason, call.q.is_cuda());
  }
  const HandBackScope scope;
  return call.pass_to(stock);
}

// Our own operator has one more argument, with which is_causal means causal_lower_right().
template <at::Tensor (*kRoute)(const Call&), typename... LowerRight>
at::Tensor entry(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                 const std::optional<at::Tensor>& attn_mask, double dropout_p, bool is_causal,
                 std::optional<double> scale, bool enable_gqa, LowerRight... lower_right) {
  const Call call{.q = query,
                  .k = key,
                  .v = value,
                  .mask = attn_mask.value_or(at::Tensor()),
                  .dropout_p = dropout_p,
                  .causal = is_causal,
                  .scale = scale,
                  .bottom_right = (lower_right || ...),
                  .enable_gqa = enable_gqa};
  const meter::AttentionScope scope = metered(call);
  return kRoute(call);
}

constexpr auto* kDirectEntry = &entry<route_direct_call, bool>;

at::Tensor call_direct_function(const Call& call) {
  static const auto op = find_op<kDirectEntry>("tilewave::scaled_dot_product_attention");
  const auto direct = [&](const auto&... all) { return op.call(all..., call.bottom_right); };
  return call.pass_to(direct);
}

// For a direct call that Python passes to PyTorch. If the overrides are on, they decide instead,
// but a jagged tensor reaches them only on CUDA.
void count_subclass_call(const std::string& reason, bool on_cuda) {
  if (!is_enabled() || (reason == "nested tensor" && !on_cuda)) {
    count_handed_back(Pass::kForward, reason, on_cuda);
  }
}

// For any other call that Python hands back.
void count_hand_back(const std::string& reason, bool is_backward, bool on_cuda) {
  count_handed_back(is_backward ? Pass::kBackward : Pass::kForward, reason, on_cuda);
}

}  // namespace

// At the first key the override runs after autocast, in grad mode and in inference mode alike, and
// export still decomposes the operator. The others are vmap's.
void override_composite(torch::Library& aten) {
  for (const c10::DispatchKey key : kCompositeKeys) {
    aten.impl("scaled_dot_product_attention", key, TORCH_FN(entry<route_pytorch_call>));
  }
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, "
      "float dropout_p, bool is_causal, float? scale, bool enable_gqa, "
      "bool lower_right=False) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : kCompositeKeys) {
    library.impl("scaled_dot_product_attention", key, TORCH_FN(kDirectEntry));
  }
  cast_under_autocast(library, "scaled_dot_product_attention");
  library.def("_count_subclass_call", &count_subclass_call);
  library.def("_count_hand_back", &count_hand_back);
}

}  // namespace tilewave::binding
