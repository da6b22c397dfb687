// The binding's one description of an attention call, and the table of its options.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>

#include "common/tensors.h"

namespace tilewave::binding {

// The inputs that can have a gradient, or those gradients. `mask` and `sinks` may be undefined.
struct Inputs {
  at::Tensor q, k, v, mask, sinks;

  Tensors list() const { return {q, k, v, mask, sinks}; }
};

// Both functions and every override fill this in, and it reaches the core with 4-D tensors. A
// tensor that was not given is undefined. tilewave/attention.h says what the options mean. Sizes
// are symbolic while a graph is traced.
struct Call {
  at::Tensor q, k, v;
  at::Tensor mask = {};
  double dropout_p = 0;
  bool causal = false;
  std::optional<double> scale = {};
  std::optional<std::int64_t> window_left = {}, window_right = {};
  bool bottom_right = false;
  double softcap = 0;
  at::Tensor sinks = {};                     // For the kernels, float32.
  at::Tensor q_starts = {}, kv_starts = {};  // For the kernels, int32.
  bool deterministic = false;                // Even if PyTorch's setting is not.
  bool differentiable_lse = false;
  at::Tensor alibi_slopes = {};  // For both engines, [1 or the sequences, heads] and float32.
  bool enable_gqa = true;        // Only scaled_dot_product_attention can turn it off.

  bool is_packed() const { return q_starts.defined(); }
  c10::SymInt sequences() const { return is_packed() ? q_starts.sym_size(0) - 1 : q.sym_size(0); }
  Inputs inputs() const { return {q, k, v, mask, sinks}; }

  // The same options for other inputs.
  Call with(const Inputs& other) const {
    Call call = *this;
    std::tie(call.q, call.k, call.v, call.mask, call.sinks) =
        std::tie(other.q, other.k, other.v, other.mask, other.sinks);
    return call;
  }

  template <typename Predicate>
  bool any_input(Predicate holds) const {
    return holds(q) || holds(k) || holds(v) || (mask.defined() && holds(mask)) ||
           (sinks.defined() && holds(sinks));
  }

  bool needs_backward() const {
    return at::GradMode::is_enabled() &&
           any_input([](const at::Tensor& t) { return t.requires_grad(); });
  }

  // The factor on q k^T. With no columns every score is 0, whatever the factor.
  double scale_or_default() const {
    const std::int64_t head_dim = q.sym_size(-1).guard_int(__FILE__, __LINE__);
    return scale.value_or(1 / std::sqrt(static_cast<double>(std::max<std::int64_t>(head_dim, 1))));
  }

  // For a function with the arguments of scaled_dot_product_attention.
  template <typename Function>
  auto pass_to(Function& function) const {
    return function(q, k, v, if_defined(mask), dropout_p, causal, scale, enable_gqa);
  }
};

enum class Trait : std::uint8_t {
  kNone,
  kFusable,     // The fallback can express it for PyTorch's fused kernels.
  kKeepsDtype,  // Autocast does not cast it.
};

template <typename Value>
struct Option {
  using Type = Value;

  Value Call::* member;
  const char* name;  // In the operators' schemas.
  Trait trait = Trait::kNone;

  bool is_on(const Call& call) const {
    if constexpr (std::is_same_v<Value, at::Tensor>) {
      return (call.*member).defined();
    } else {
      return call.*member != Value{};
    }
  }
};

// This gives the operators their schemas and signatures, and autograd what it saves and restores.
// An option is off at the default value of its type, which must be one that ops.cpp lists. Python
// passes them in this order.
inline constexpr std::tuple kOptions{
    Option{&Call::mask, "mask", Trait::kFusable},
    Option{&Call::dropout_p, "dropout_p", Trait::kFusable},
    Option{&Call::causal, "causal", Trait::kFusable},
    Option{&Call::scale, "scale", Trait::kFusable},
    Option{&Call::window_left, "window_size_left", Trait::kFusable},
    Option{&Call::window_right, "window_size_right", Trait::kFusable},
    Option{&Call::bottom_right, "bottom_right", Trait::kFusable},
    Option{&Call::softcap, "softcap"},
    Option{&Call::sinks, "sinks", Trait::kKeepsDtype},
    Option{&Call::q_starts, "cu_seqlens_q", Trait::kFusable},
    Option{&Call::kv_starts, "cu_seqlens_k", Trait::kFusable},
    Option{&Call::deterministic, "deterministic", Trait::kFusable},
    Option{&Call::differentiable_lse, "differentiable_lse"},
    Option{&Call::alibi_slopes, "alibi_slopes", Trait::kKeepsDtype},
};

template <typename Visit>
void for_each_option(Visit visit) {
  std::apply([&](const auto&... option) { (visit(option), ...); }, kOptions);
}

// Results of the forward pass, and inputs of the backward pass.
struct Saved {
  at::Tensor out;
  at::Tensor lse = {};
  // For the kernels, int64: with dropout its seed and offset, and then the core's `lse_parts`,
  // which may be left out. For the fallback, its seed.
  at::Tensor state = {};
};

inline bool has_lse_parts(const Call& call) {
  return at::isReducedFloatingType(call.q.scalar_type());
}
inline std::int64_t dropout_words(const Call& call) { return call.dropout_p != 0 ? 2 : 0; }

// The gradients of the forward pass's results.
struct Upstream {
  at::Tensor out;
  at::Tensor lse = {};
};

}  // namespace tilewave::binding
