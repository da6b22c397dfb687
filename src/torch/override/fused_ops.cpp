// Overrides of PyTorch's fused attention operators. Their results have the shapes, dtypes and
// strides of PyTorch's meta functions, which compiled code asserts. Without dropout a backward
// needs only `out` and `lse`, so either half may be ours and the other PyTorch's.
#include <ATen/core/stack.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string_view>
#include <utility>

#include "attention/allocation.h"
#include "attention/check.h"
#include "attention/fold.h"
#include "attention/launch.h"
#include "common/boxed_arguments.h"
#include "common/stats.h"
#include "override/lse_room.h"
#include "override/override_op.h"
#include "override/overrides.h"

namespace tilewave::binding {
namespace {

enum class Backend : std::uint8_t { kCudnn, kFlash, kEfficient };

// The arguments whose meaning this file knows.
// clang-format off
constexpr auto kKnownArguments = std::to_array<std::string_view>({
    "query", "key", "value", "attn_bias", "dropout_p", "is_causal", "scale", "compute_log_sumexp",
    "return_debug_mask", "grad_out", "grad_out_", "out", "logsumexp", "cum_seq_q", "cum_seq_k",
    "max_q", "max_k", "philox_seed", "philox_offset", "grad_input_mask"});
// clang-format on

// One call of a fused operator, forward or backward.
class FusedCall {
 public:
  FusedCall(Pass pass, const Arguments& arguments, Backend backend)
      : backend_(backend),
        pass_(pass),
        arguments_(arguments),
        call_{.q = arguments.tensor("query"),
              .k = arguments.tensor("key"),
              .v = arguments.tensor("value"),
              .mask = arguments.tensor("attn_bias"),
              .dropout_p = arguments.number("dropout_p").value_or(0),
              .causal = arguments.flag("is_causal"),
              .scale = arguments.number("scale"),
              .bottom_right = backend == Backend::kFlash} {}

  Problem why_handed_back() const {
    if (arguments_.tensor("cum_seq_q").defined()) return "nested tensor";
    if (why_invalid(call_)) return "invalid arguments";
    if (auto reason = why_not_served(call_)) return reason;
    // Nothing in the saved state says whose forward made it, and the two drop different weights.
    if (call_.dropout_p != 0) return "dropout in a trace";
    if (!has_kernel_shapes(call_)) return "broadcast in a trace";
    if (const auto name = arguments_.other_than(kKnownArguments)) return "argument " + *name;
    if (arguments_.flag("return_debug_mask")) return "return_debug_mask";
    if (backend_ == Backend::kEfficient && call_.mask.defined() && call_.mask.dim() != 4) {
      return "invalid arguments";
    }
    if (backend_ == Backend::kFlash && call_.q.size(3) != call_.v.size(3))
      return "invalid arguments";
    return std::nullopt;
  }

  Stack run() const { return pass_ == Pass::kForward ? forward() : backward(); }

 private:
  Call kernel_call() const {
    return call_.with({call_.q, call_.k, call_.v, kernel_mask(call_), {}});
  }

  // For the gradient of `input`, or with the query and the value dim, for `out`.
  at::Tensor empty_result(const at::Tensor& input, std::int64_t columns) const {
    std::array<std::int64_t, 4> order{0, 2, 1, 3};
    if (backend_ != Backend::kEfficient) {
      if (columns == input.size(3)) return at::empty_like(input);
      std::ranges::sort(order, {}, [&](auto dim) { return std::pair{-input.stride(dim), dim}; });
    }
    return at::empty_permuted({input.size(0), input.size(1), input.size(2), columns}, order,
                              input.options());
  }

  // The efficient operator pads its rows to a multiple of 16.
  static at::Tensor empty_bias_gradient(const at::Tensor& bias) {
    c10::DimVector sizes(bias.sizes());
    sizes.back() = (sizes.back() + 15) / 16 * 16;
    return at::empty(sizes, bias.options()).slice(-1, 0, bias.size(-1));
  }

  // The efficient operators keep rows of `lse` padded to a multiple of 32.
  Saved attend() const {
    const std::int64_t length = call_.q.size(2);
    const std::int64_t padded = backend_ == Backend::kEfficient ? (length + 31) / 32 * 32 : length;
    const at::Tensor out = empty_result(call_.q, call_.v.size(3));
    const at::Tensor lse = empty_lse_with_room({call_.q.size(0), call_.q.size(1), padded}, call_);
    const at::Tensor written = padded == length ? lse : empty_lse(call_.q);
    launch_forward(kernel_call(), {out, written}, room_behind(lse, call_));
    if (padded != length && is_lse_wanted()) {
      copies_made.add();
      lse.fill_(std::numeric_limits<double>::infinity()).slice(2, 0, length).copy_(written);
    }
    return {out, lse};
  }

  bool is_lse_wanted() const {
    return pass_ == Pass::kBackward || arguments_.flag("compute_log_sumexp");
  }

  // For the random state and the debug mask, which nothing reads when there is no dropout.
  at::Tensor placeholder(c10::IntArrayRef sizes, at::ScalarType dtype) const {
    return at::empty(sizes, call_.q.options().dtype(dtype));
  }

  Stack forward() const {
    const auto [out, lse, state] = attend();
    if (call_.mask.defined() && is_lse_wanted()) {
      // PyTorch writes 0 for a row with no key: its backward would make NaN of minus infinity.
      lse.nan_to_num_(/*nan=*/std::numeric_limits<double>::quiet_NaN(),
                      /*posinf=*/std::numeric_limits<double>::infinity(), /*neginf=*/0);
    }

    if (backend_ == Backend::kEfficient) {
      const at::Tensor kept =
          is_lse_wanted() ? lse : placeholder({call_.q.size(0), call_.q.size(1), 0}, at::kFloat);
      return {out, kept, placeholder({}, at::kLong), placeholder({}, at::kLong)};
    }
    const at::Tensor none;
    const bool is_cudnn = backend_ == Backend::kCudnn;
    Stack results{
        out, is_cudnn ? lse.unsqueeze(3) : lse, none, none, call_.q.size(2), call_.k.size(2)};
    if (is_cudnn) {
      torch::jit::push(results, placeholder({}, at::kLong), placeholder({}, at::kLong), none);
    } else {
      torch::jit::push(results, placeholder({2}, at::kUInt64), placeholder({}, at::kUInt64),
                       placeholder({0}, call_.q.scalar_type()));
    }
    return results;
  }

  Stack backward() const {
    const bool is_efficient = backend_ == Backend::kEfficient;
    const at::Tensor grad_out = arguments_.tensor(is_efficient ? "grad_out_" : "grad_out");
    Inputs grads;
    at::Tensor grad_bias;
    if (grad_out.defined()) {
      const Call call = kernel_call();
      grads.q = empty_result(call_.q, call_.q.size(3));
      grads.k = empty_result(call_.k, call_.k.size(3));
      grads.v = empty_result(call_.v, call_.v.size(3));
      if (call.mask.defined() && arguments_.flag("grad_input_mask", 3)) {
        grad_bias = empty_bias_gradient(call_.mask);
        grads.mask = grad_bias.view(call.mask.sizes());
      }
      const auto [out, lse, state] = saved();
      const at::Tensor rows = is_efficient ? lse.slice(2, 0, call_.q.size(2)) : lse;
      launch_backward(call, {out, rows}, {grad_out}, grads, room_behind(lse, call_));
    }
    Stack results{grads.q, grads.k, grads.v};
    if (is_efficient) results.emplace_back(grad_bias);
    return results;
  }

  Saved saved() const {
    at::Tensor lse = arguments_.tensor("logsumexp");
    if (lse.dim() == 4) lse = lse.squeeze(3);
    // PyTorch does not ask the forward for `lse` if only the bias needs a gradient.
    if (backend_ == Backend::kEfficient && lse.size(2) < call_.q.size(2)) return attend();
    return {.out = arguments_.tensor("out"), .lse = lse};
  }

  Backend backend_;
  Pass pass_;
  Arguments arguments_;
  Call call_;
};

// A call of an operator that the efficient ones are built on. Jagged tensors and
// causal_lower_right() make them. None is served, but each is counted.
class InnerCall {
 public:
  InnerCall(Pass /*pass*/, const Arguments& arguments) : arguments_(arguments) {}

  Problem why_handed_back() const {
    constexpr std::int64_t kCausalFromBottomRight = 2;
    if (arguments_.tensor("cu_seqlens_q").defined()) return "nested tensor";
    if (arguments_.integer("custom_mask_type") == kCausalFromBottomRight) {
      return "bottom-right causal mask";
    }
    return "private operator";
  }

 private:
  Arguments arguments_;
};

}  // namespace

void override_fused_ops() {
  for (const auto& [backend, word] :
       {std::pair{Backend::kCudnn, "cudnn"}, std::pair{Backend::kFlash, "flash"},
        std::pair{Backend::kEfficient, "efficient"}}) {
    const std::string name = c10::str("aten::_scaled_dot_product_", word, "_attention");
    override_op<FusedCall>(name, Pass::kForward, backend);
    override_op<FusedCall>(name + "_backward", Pass::kBackward, backend);
  }
  override_op<InnerCall>("aten::_efficient_attention_forward", Pass::kForward);
  override_op<InnerCall>("aten::_efficient_attention_backward", Pass::kBackward);
}

}  // namespace tilewave::binding
