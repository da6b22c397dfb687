// Overrides of PyTorch's inner flash operators, which take tokens first, packed sequences and a
// window. As in fused_ops.cpp, results follow the meta functions, and either pass may be PyTorch's.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "attention/check.h"
#include "attention/launch.h"
#include "attention/lengths.h"
#include "common/boxed_arguments.h"
#include "override/override_op.h"
#include "override/overrides.h"

namespace tilewave::binding {
namespace {

// The arguments whose meaning this file knows.
// clang-format off
constexpr auto kFlashArguments = std::to_array<std::string_view>({
    "query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal",
    "return_debug_mask", "scale", "window_size_left", "window_size_right", "grad_out", "out",
    "logsumexp", "rng_state", "unused"});
// clang-format on

class FlashCall {
 public:
  FlashCall(Pass pass, const Arguments& arguments)
      : pass_(pass),
        arguments_(arguments),
        is_packed_(arguments.tensor("cum_seq_q").defined()),
        q_(arguments.tensor("query")),
        k_(arguments.tensor("key")),
        v_(arguments.tensor("value")) {}

  Problem why_handed_back() const {
    if (const auto name = arguments_.other_than(kFlashArguments)) return "argument " + *name;
    if (arguments_.flag("return_debug_mask")) return "return_debug_mask";
    // Nothing in the saved state says whose forward made it, and the two drop different weights.
    if (arguments_.number("dropout_p") != 0) return "dropout in a private operator";
    if (!has_valid_form()) return "invalid arguments";
    const Call whole = call();
    return why_invalid(whole, Function::kTilewave) ? "invalid arguments" : why_not_served(whole);
  }

  Stack run() const { return pass_ == Pass::kForward ? forward(call()) : backward(call()); }

 private:
  bool has_valid_form() const {
    const std::int64_t rank = is_packed_ ? 3 : 4;
    const auto is_int32_here = [&](std::string_view name) {
      const at::Tensor starts = arguments_.tensor(name);
      return starts.defined() && starts.scalar_type() == at::kInt && starts.device() == q_.device();
    };
    return q_.dim() == rank && k_.dim() == rank && v_.dim() == rank && q_.size(-1) == v_.size(-1) &&
           (is_packed_ ? is_int32_here("cum_seq_q") && is_int32_here("cum_seq_k")
                       : !arguments_.tensor("cum_seq_k").defined());
  }

  at::Tensor heads_first(const at::Tensor& tensor) const {
    return is_packed_ ? as_batch(tensor) : tensor.transpose(1, 2);
  }
  at::Tensor batched(const at::Tensor& lse) const { return is_packed_ ? lse.unsqueeze(0) : lse; }

  // PyTorch takes a side that is as long as the keys to have no limit.
  std::optional<std::int64_t> window(std::string_view name) const {
    const std::int64_t size = arguments_.integer(name).value_or(-1);
    const std::int64_t keys = is_packed_ ? arguments_.integer("max_k").value_or(0) : k_.size(1);
    return size >= 0 && size < keys ? std::optional(size) : std::nullopt;
  }

  Call call() const {
    return {.q = heads_first(q_),
            .k = heads_first(k_),
            .v = heads_first(v_),
            .causal = arguments_.flag("is_causal"),
            .scale = arguments_.number("scale"),
            .window_left = window("window_size_left"),
            .window_right = window("window_size_right"),
            .bottom_right = true,
            .q_starts = arguments_.tensor("cum_seq_q"),
            .kv_starts = arguments_.tensor("cum_seq_k")};
  }

  Stack forward(const Call& call) const {
    const auto empty = [&](c10::IntArrayRef sizes, at::ScalarType dtype) {
      return at::empty(sizes, q_.options().dtype(dtype));
    };
    const at::Tensor out = at::empty_like(q_);
    const at::Tensor lse =
        empty(call.q.sizes().slice(is_packed_ ? 1 : 0, is_packed_ ? 2 : 3), at::kFloat);
    launch_forward(call, {.out = heads_first(out), .lse = batched(lse)});
    return {out, lse, empty({2}, at::kUInt64), empty({}, at::kUInt64),
            empty({0}, q_.scalar_type())};
  }

  Stack backward(const Call& call) const {
    const at::Tensor q = at::empty_like(q_), k = at::empty_like(k_), v = at::empty_like(v_);
    const Saved saved{.out = heads_first(arguments_.tensor("out")),
                      .lse = batched(arguments_.tensor("logsumexp"))};
    launch_backward(
        call, saved, {heads_first(arguments_.tensor("grad_out"))},
        {.q = heads_first(q), .k = heads_first(k), .v = heads_first(v), .mask = {}, .sinks = {}});
    return {q, k, v};
  }

  Pass pass_;
  Arguments arguments_;
  bool is_packed_;
  at::Tensor q_, k_, v_;
};

}  // namespace

void override_flash_ops(torch::Library& aten) {
  override_op<FlashCall>(aten, "aten::_flash_attention_forward", Pass::kForward);
  override_op<FlashCall>(aten, "aten::_flash_attention_backward", Pass::kBackward);
}

}  // namespace tilewave::binding
