// tilewave's own operators, called through the dispatcher so that tracing sees them. They take the
// shapes of the core, and the arguments q, k, v and then kOptions.
//
//   tilewave::attention   runs the kernels, and never hands a call back
//   tilewave::_fallback   runs PyTorch's operators on any call
#pragma once

#include <torch/library.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "attention/call.h"
#include "common/find_op.h"

namespace tilewave::binding {

enum class Engine : bool { kKernels, kFallback };

// The result is differentiable in `out`, and on request in `lse`. With dropout the fallback takes
// an int64 `seed`, which its backward pass takes as `state`.
Saved forward_op(Engine engine, const Call& call, const at::Tensor& seed = {});

// The result has a `mask` and `sinks` in any case, which are empty unless wanted. The fallback
// needs neither `out` nor `lse`.
Inputs backward_op(Engine engine, const Call& call, const Saved& saved, const Upstream& upstream,
                   bool mask_needs_grad);

// For an operator that only calls others. The last two are vmap's.
inline constexpr std::array kCompositeKeys{c10::DispatchKey::CompositeImplicitAutograd,
                                           c10::DispatchKey::FuncTorchBatchedDecomposition,
                                           c10::DispatchKey::FuncTorchVmapMode};

// Defines an operator whose schema has q, k, v and the options between `start` and `end`.
void define_with_options(torch::Library& library, const char* start, const char* end,
                         const std::vector<at::Tag>& tags);
void cast_options_under_autocast(torch::Library& library, const char* op);

// Kernels with the operators' signatures, which gather their arguments and call `kRun`.
template <std::size_t... kIndex>
class KernelsFor {
  using Tensor = at::Tensor;
  using Optional = std::optional<Tensor>;

  template <std::size_t kAt>
  using Value = typename std::tuple_element_t<kAt, decltype(kOptions)>::Type;
  template <std::size_t kAt>
  using Argument =
      std::conditional_t<std::is_same_v<Value<kAt>, Tensor>, const Optional&, Value<kAt>>;
  template <std::size_t kAt>
  static constexpr Value<kAt> Call::* kMember = std::get<kAt>(kOptions).member;

  static Tensor member(const Optional& tensor) { return tensor.value_or(Tensor()); }
  static auto member(const auto& value) { return value; }
  static Optional argument(const Tensor& tensor) { return if_defined(tensor); }
  static auto argument(const auto& value) { return value; }

  static Call gather(const Tensor& q, const Tensor& k, const Tensor& v,
                     Argument<kIndex>... options) {
    Call call{q, k, v};
    ((call.*kMember<kIndex> = member(options)), ...);
    return call;
  }

 public:
  // The reverse: calls `op` with its own arguments on either side of those of `call`.
  static auto spread(const auto& op, const auto& first, const Call& call, const auto&... last) {
    const auto with_first = [&](const auto&... own) {
      return op.call(own..., call.q, call.k, call.v, argument(call.*kMember<kIndex>)..., last...);
    };
    return std::apply(with_first, first);
  }

  template <Saved (*kRun)(Call)>
  static std::tuple<Tensor, Tensor> attend(const Tensor& q, const Tensor& k, const Tensor& v,
                                           Argument<kIndex>... options) {
    Saved saved = kRun(gather(q, k, v, options...));
    return {std::move(saved.out), std::move(saved.lse)};
  }

  template <auto* kRun>
  static std::tuple<Tensor, Tensor, Optional> forward(const Tensor& q, const Tensor& k,
                                                      const Tensor& v, Argument<kIndex>... options,
                                                      const Optional& seed) {
    Saved saved = kRun(gather(q, k, v, options...), member(seed));
    return {std::move(saved.out), std::move(saved.lse), if_defined(saved.state)};
  }

  // Neither of these has an optional result, or vmap could not loop over it.
  template <auto* kRun>
  static std::tuple<Tensor, Tensor> fallback(const Tensor& q, const Tensor& k, const Tensor& v,
                                             Argument<kIndex>... options, const Optional& seed) {
    const auto [out, lse, state] = forward<kRun>(q, k, v, options..., seed);
    return {out, lse};
  }

  template <Inputs (*kRun)(const Call&, const Saved&, const Upstream&, bool)>
  static std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(
      const Tensor& grad_out, const Optional& grad_lse, const Optional& out, const Optional& lse,
      const Optional& state, bool mask_needs_grad, const Tensor& q, const Tensor& k,
      const Tensor& v, Argument<kIndex>... options) {
    const Inputs grads =
        kRun(gather(q, k, v, options...), {member(out), member(lse), member(state)},
             {grad_out, member(grad_lse)}, mask_needs_grad);
    return {grads.q, grads.k, grads.v, grads.mask, grads.sinks};
  }
};

template <std::size_t... kIndex>
KernelsFor<kIndex...> kernels_for(std::index_sequence<kIndex...>);
using Kernels =
    decltype(kernels_for(std::make_index_sequence<std::tuple_size_v<decltype(kOptions)>>()));

}  // namespace tilewave::binding
