#include "attention/ops.h"

#include <ATen/ops/empty.h>

#include <string>

#include "attention/allocation.h"
#include "attention/launch.h"
#include "common/autocast.h"

namespace tilewave::binding {
namespace {

// The types that an option may have, as a schema writes them.
std::string schema_of(const Option<at::Tensor>& o) { return c10::str("Tensor? ", o.name, "=None"); }
std::string schema_of(const Option<bool>& o) { return c10::str("bool ", o.name, "=False"); }
std::string schema_of(const Option<double>& o) { return c10::str("float ", o.name, "=0."); }
std::string schema_of(const Option<std::optional<double>>& o) {
  return c10::str("float? ", o.name, "=None");
}
std::string schema_of(const Option<std::optional<std::int64_t>>& o) {
  return c10::str("int? ", o.name, "=None");
}

// A fake kernel is the real one without the launch, so their strides cannot disagree.
template <bool kLaunches>
Saved run_forward(const Call& call, const at::Tensor& /*tag*/) {
  const Saved results{.out = empty_in_order_of(call.q, call.v.sym_size(-1)),
                      .lse = empty_lse(call.q),
                      .state = empty_state(call)};
  if constexpr (kLaunches) launch_forward(call, results);
  return results;
}

template <bool kLaunches>
Inputs run_backward(const Call& call, const Saved& saved, const Upstream& upstream,
                    bool mask_needs_grad) {
  const Inputs grads = empty_gradients(call, mask_needs_grad);
  if constexpr (kLaunches) launch_backward(call, saved, upstream, grads);
  return with_placeholders(grads);
}

}  // namespace

Saved forward_op(Engine engine, const Call& call, const at::Tensor& seed) {
  if (engine == Engine::kFallback) {
    static const auto op = find_op<Kernels::fallback<run_forward<true>>>("tilewave::_fallback");
    auto [out, lse] = Kernels::spread(op, std::tuple(), call, if_defined(seed));
    return {std::move(out), std::move(lse)};
  }
  static const auto op = find_op<Kernels::forward<run_forward<true>>>("tilewave::attention");
  // The compiler merges calls with equal arguments, random or not, but never two new tensors.
  std::optional<at::Tensor> tag;
  if (call.dropout_p != 0 && is_traced(call.q)) tag = at::empty({0}, call.q.options());
  auto [out, lse, state] = Kernels::spread(op, std::tuple(), call, tag);
  return {std::move(out), std::move(lse), std::move(state).value_or(at::Tensor())};
}

Inputs backward_op(Engine engine, const Call& call, const Saved& saved, const Upstream& upstream,
                   bool mask_needs_grad) {
  constexpr auto* kKernel = Kernels::backward<run_backward<true>>;
  static const auto of_kernels = find_op<kKernel>("tilewave::attention_backward");
  static const auto of_fallback = find_op<kKernel>("tilewave::_fallback_backward");
  const std::tuple first(upstream.out, if_defined(upstream.lse), if_defined(saved.out),
                         if_defined(saved.lse), if_defined(saved.state), mask_needs_grad);
  const auto [q, k, v, mask, sinks] =
      Kernels::spread(engine == Engine::kKernels ? of_kernels : of_fallback, first, call);
  return {q, k, v, mask, sinks};
}

void define_with_options(torch::Library& library, const char* start, const char* end,
                         const std::vector<at::Tag>& tags) {
  std::string schema = c10::str(start, "Tensor q, Tensor k, Tensor v");
  for_each_option([&](const auto& option) { schema += ", " + schema_of(option); });
  library.def((schema + end).c_str(), tags);
}

void cast_options_under_autocast(torch::Library& library, const char* op) {
  std::vector<std::string> kept;
  for_each_option([&](const auto& option) {
    if (option.trait == Trait::kKeepsDtype) kept.emplace_back(option.name);
  });
  cast_under_autocast(library, op, kept);
}

TORCH_LIBRARY(tilewave, library) {
  constexpr at::Tag kCompliant = at::Tag::pt2_compliant_tag, kExact = at::Tag::needs_exact_strides;
  define_with_options(library, "attention(",
                      ", Tensor? tag=None) -> (Tensor out, Tensor lse, Tensor? state)",
                      {kCompliant, kExact, at::Tag::nondeterministic_seeded});
  define_with_options(library, "_fallback(", ", Tensor? seed=None) -> (Tensor out, Tensor lse)",
                      {kCompliant, kExact});
  for (const std::string name : {"attention_backward", "_fallback_backward"}) {
    const std::string start = name +
                              "(Tensor grad_out, Tensor? grad_lse, Tensor? out, Tensor? lse, "
                              "Tensor? state, bool mask_needs_grad, ";
    define_with_options(
        library, start.c_str(),
        ") -> (Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_mask, Tensor grad_sinks)",
        {kCompliant, kExact, at::Tag::nondeterministic_bitwise});
  }
  cast_options_under_autocast(library, "attention");
  library.impl("attention", at::kCUDA, TORCH_FN(Kernels::forward<run_forward<true>>));
  library.impl("attention", at::kMeta, TORCH_FN(Kernels::forward<run_forward<false>>));
  library.impl("attention_backward", at::kCUDA, TORCH_FN(Kernels::backward<run_backward<true>>));
  library.impl("attention_backward", at::kMeta, TORCH_FN(Kernels::backward<run_backward<false>>));
}

}  // namespace tilewave::binding
