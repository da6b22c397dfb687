// Overrides of PyTorch's inner flash and cuDNN operators, which take tokens first and packed
// sequences. As in fused_ops.cpp, results follow the meta functions, and either pass may be
// PyTorch's.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <torch/headeronly/version.h>

#include <array>
#include <cstdint>
#include <string_view>

#include "attention/check.h"
#include "attention/launch.h"
#include "attention/lengths.h"
#include "common/boxed_arguments.h"
#include "override/lse_room.h"
#include "override/override_op.h"
#include "override/overrides.h"

namespace tilewave::binding {
namespace {

// The arguments whose meaning this file knows.
// clang-format off
constexpr auto kVarlenArguments = std::to_array<std::string_view>({
    "query", "key", "value", "cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal",
    "return_debug_mask", "scale", "window_size_left", "window_size_right", "grad_out", "out",
    "logsumexp", "rng_state", "unused", "num_splits", "grad_logsumexp", "compute_log_sumexp",
    "philox_seed", "philox_offset"});
// clang-format on

// cuDNN's `lse` is [tokens, heads, 1] in torch 2.11, and [heads, tokens] from 2.14 on, where
// varlen_attn() begins to use it. For the releases between them that is not known.
constexpr bool kHasTokensFirstInLse = TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 11;
constexpr bool kKnowsCudnnsLse =
    kHasTokensFirstInLse || TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14;

enum class Varlen : bool { kFlash, kCudnn };

class VarlenCall {
 public:
  VarlenCall(Pass pass, const Arguments& arguments, Varlen family)
      : pass_(pass),
        is_cudnn_(family == Varlen::kCudnn),
        arguments_(arguments),
        is_packed_(arguments.tensor("cum_seq_q").defined()),
        q_(arguments.tensor("query")),
        k_(arguments.tensor("key")),
        v_(arguments.tensor("value")) {}

  Problem why_handed_back() const {
    if (is_cudnn_ && !(is_packed_ && kKnowsCudnnsLse)) return "private operator";
    if (const auto name = arguments_.other_than(kVarlenArguments)) return "argument " + *name;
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
    return q_.dim() == rank && k_.dim() == rank && v_.dim() == rank &&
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
            .bottom_right = !is_cudnn_,
            .q_starts = arguments_.tensor("cum_seq_q"),
            .kv_starts = arguments_.tensor("cum_seq_k"),
            // One split asks that a sequence's bits do not depend on its batch.
            .deterministic = arguments_.integer("num_splits") == 1};
  }

  Stack forward(const Call& call) const {
    const auto empty = [&](c10::IntArrayRef sizes, at::ScalarType dtype) {
      return at::empty(sizes, q_.options().dtype(dtype));
    };
    at::DimVector sizes(q_.sizes());
    sizes.back() = v_.size(-1);
    const at::Tensor out =
        v_.size(-1) == q_.size(-1) ? at::empty_like(q_) : empty(sizes, q_.scalar_type());
    const c10::IntArrayRef rows = call.q.sizes().slice(is_packed_ ? 1 : 0, is_packed_ ? 2 : 3);
    const bool is_transposed = is_cudnn_ && kHasTokensFirstInLse;
    const at::Tensor lse = is_transposed ? empty_lse_with_room({rows[1], rows[0], 1}, call)
                                         : empty_lse_with_room(rows, call);
    const at::Tensor written = is_transposed ? empty(rows, at::kFloat) : lse;
    launch_forward(call, {.out = heads_first(out), .lse = batched(written)},
                   room_behind(lse, call));
    if (is_transposed) lse.copy_(written.t().unsqueeze(2));
    if (is_cudnn_) {
      return {out,
              lse,
              call.q_starts,
              call.kv_starts,
              *arguments_.find("max_q"),
              *arguments_.find("max_k"),
              empty({}, at::kLong),
              empty({}, at::kLong),
              at::Tensor()};
    }
    return {out, lse, empty({2}, at::kUInt64), empty({}, at::kUInt64),
            empty({0}, q_.scalar_type())};
  }

  Stack backward(const Call& call) const {
    const at::Tensor q = at::empty_like(q_), k = at::empty_like(k_), v = at::empty_like(v_);
    at::Tensor lse = arguments_.tensor("logsumexp");
    if (is_cudnn_ && kHasTokensFirstInLse) lse = lse.squeeze(-1).t();
    const Saved saved{.out = heads_first(arguments_.tensor("out")), .lse = batched(lse)};
    const at::Tensor grad_lse = arguments_.tensor("grad_logsumexp");
    launch_backward(
        call, saved,
        {heads_first(arguments_.tensor("grad_out")),
         grad_lse.defined() ? batched(grad_lse) : grad_lse},
        {.q = heads_first(q), .k = heads_first(k), .v = heads_first(v), .mask = {}, .sinks = {}},
        room_behind(lse, call));
    return {q, k, v};
  }

  Pass pass_;
  bool is_cudnn_;
  Arguments arguments_;
  bool is_packed_;
  at::Tensor q_, k_, v_;
};

}  // namespace

void override_varlen_ops() {
  override_op<VarlenCall>("aten::_flash_attention_forward", Pass::kForward, Varlen::kFlash);
  override_op<VarlenCall>("aten::_flash_attention_backward", Pass::kBackward, Varlen::kFlash);
  override_op<VarlenCall>("aten::_cudnn_attention_forward", Pass::kForward, Varlen::kCudnn);
  override_op<VarlenCall>("aten::_cudnn_attention_backward", Pass::kBackward, Varlen::kCudnn);
}

}  // namespace tilewave::binding
