// Overrides of PyTorch's fused attention operators. Their results have the shapes, dtypes and
// strides of PyTorch's meta functions, which compiled code asserts. Without dropout a backward
// needs only `out` and `lse`, so either half may be ours and the other PyTorch's.
#include <ATen/core/stack.h>
#include <ATen/ops/constant_pad_nd.h>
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
#include "attention/call.h"
#include "attention/fold.h"
#include "attention/launch.h"
#include "common/boxed_arguments.h"
#include "common/stats.h"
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
        q_(arguments.tensor("query")),
        k_(arguments.tensor("key")),
        v_(arguments.tensor("value")),
        bias_(arguments.tensor("attn_bias")),
        call_{.query = q_,
              .key = k_,
              .value = v_,
              .attn_mask = bias_,
              .dropout_p = arguments.number("dropout_p").value_or(0),
              .is_causal = arguments.flag("is_causal"),
              .scale = arguments.number("scale"),
              .enable_gqa = true} {}
  FusedCall(const FusedCall&) = delete;  // `call_` refers to the other members.
  FusedCall& operator=(const FusedCall&) = delete;

  std::optional<std::string> why_handed_back() const {
    if (arguments_.tensor("cum_seq_q").defined()) return "nested tensor";
    if (why_invalid(call_)) return "invalid arguments";
    if (auto reason = why_not_served(call_)) return reason;
    // Nothing in the saved state says whose forward made it, and the two drop different weights.
    if (call_.dropout_p != 0) return "dropout in a trace";
    if (!has_kernel_shapes(call_)) return "broadcast in a trace";
    if (const auto name = arguments_.other_than(kKnownArguments)) return "argument " + *name;
    if (arguments_.flag("return_debug_mask")) return "return_debug_mask";
    if (backend_ == Backend::kEfficient && call_.mask() != nullptr && call_.mask()->dim() != 4) {
      return "invalid arguments";
    }
    if (backend_ == Backend::kFlash && q_.size(3) != v_.size(3)) return "invalid arguments";
    return std::nullopt;
  }

  Stack run() const { return pass_ == Pass::kForward ? forward() : backward(); }

 private:
  Operands operands(const std::optional<at::Tensor>& mask) const {
    return {.q = q_,
            .k = k_,
            .v = v_,
            .mask = mask,
            .causal = call_.is_causal,
            .scale = call_.scale,
            .extras = {.bottom_right = backend_ == Backend::kFlash}};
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

  Saved attend() const {
    Saved saved{.out = empty_result(q_, v_.size(3)), .lse = empty_lse(q_), .dropout_state = {}};
    launch_forward(operands(kernel_mask(call_)), saved);
    return saved;
  }

  // For the random state and the debug mask, which nothing reads when there is no dropout.
  at::Tensor placeholder(c10::IntArrayRef sizes, at::ScalarType dtype) const {
    return at::empty(sizes, q_.options().dtype(dtype));
  }

  // The efficient operators keep rows of `lse` padded to a multiple of 32.
  at::Tensor padded(const at::Tensor& lse) const {
    if (!arguments_.flag("compute_log_sumexp")) {
      return placeholder({q_.size(0), q_.size(1), 0}, at::kFloat);
    }
    const std::int64_t padding = (32 - (q_.size(2) % 32)) % 32;
    if (padding == 0) return lse;
    count_copy();
    return at::constant_pad_nd(lse, {0, padding}, std::numeric_limits<double>::infinity());
  }

  Stack forward() const {
    const auto [out, lse, dropout_state] = attend();
    if (call_.mask() != nullptr && arguments_.flag("compute_log_sumexp")) {
      // PyTorch writes 0 for a row with no key: its backward would make NaN of minus infinity.
      lse.nan_to_num_(/*nan=*/std::numeric_limits<double>::quiet_NaN(),
                      /*posinf=*/std::numeric_limits<double>::infinity(), /*neginf=*/0);
    }

    if (backend_ == Backend::kEfficient) {
      return {out, padded(lse), placeholder({}, at::kLong), placeholder({}, at::kLong)};
    }
    const at::Tensor none;
    const bool is_cudnn = backend_ == Backend::kCudnn;
    Stack results{out, is_cudnn ? lse.unsqueeze(3) : lse, none, none, q_.size(2), k_.size(2)};
    if (is_cudnn) {
      torch::jit::push(results, placeholder({}, at::kLong), placeholder({}, at::kLong), none);
    } else {
      torch::jit::push(results, placeholder({2}, at::kUInt64), placeholder({}, at::kUInt64),
                       placeholder({0}, q_.scalar_type()));
    }
    return results;
  }

  Stack backward() const {
    const bool is_efficient = backend_ == Backend::kEfficient;
    const at::Tensor grad_out = arguments_.tensor(is_efficient ? "grad_out_" : "grad_out");
    Gradients grads;
    at::Tensor grad_bias;
    if (grad_out.defined()) {
      const std::optional<at::Tensor> mask = kernel_mask(call_);
      grads.q = empty_result(q_, q_.size(3));
      grads.k = empty_result(k_, k_.size(3));
      grads.v = empty_result(v_, v_.size(3));
      if (mask && arguments_.flag("grad_input_mask", 3)) {
        grad_bias = empty_bias_gradient(arguments_.tensor("attn_bias"));
        grads.mask = grad_bias.view(mask->sizes());
      }
      launch_backward(operands(mask), saved(), {grad_out}, grads);
    }
    Stack results{grads.q, grads.k, grads.v};
    if (is_efficient) results.emplace_back(grad_bias);
    return results;
  }

  Saved saved() const {
    at::Tensor lse = arguments_.tensor("logsumexp");
    if (lse.dim() == 4) lse = lse.squeeze(3);
    if (backend_ == Backend::kEfficient) {
      // PyTorch does not ask the forward for `lse` if only the bias needs a gradient.
      if (lse.size(2) < q_.size(2)) return attend();
      lse = lse.slice(2, 0, q_.size(2));
    }
    return {.out = arguments_.tensor("out"), .lse = lse, .dropout_state = {}};
  }

  Backend backend_;
  Pass pass_;
  Arguments arguments_;
  at::Tensor q_, k_, v_;
  std::optional<at::Tensor> bias_;
  Call call_;
};

// A call of an operator that the cuDNN and efficient ones are built on. Jagged tensors and
// causal_lower_right() make them. None is served, but each is counted.
class InnerCall {
 public:
  InnerCall(Pass /*pass*/, const Arguments& arguments) : arguments_(arguments) {}

  std::optional<std::string> why_handed_back() const {
    constexpr std::int64_t kCausalFromBottomRight = 2;
    if (arguments_.any_tensor({"cum_seq_q", "cu_seqlens_q"}).defined()) return "nested tensor";
    if (arguments_.integer("custom_mask_type") == kCausalFromBottomRight) {
      return "bottom-right causal mask";
    }
    return "private operator";
  }

 private:
  Arguments arguments_;
};

}  // namespace

void override_fused_ops(torch::Library& aten) {
  for (const auto& [backend, word] :
       {std::pair{Backend::kCudnn, "cudnn"}, std::pair{Backend::kFlash, "flash"},
        std::pair{Backend::kEfficient, "efficient"}}) {
    const std::string name = c10::str("aten::_scaled_dot_product_", word, "_attention");
    override_op<FusedCall>(aten, name, Pass::kForward, backend);
    override_op<FusedCall>(aten, name + "_backward", Pass::kBackward, backend);
    if (backend == Backend::kFlash) continue;
    const std::string inner = c10::str("aten::_", word, "_attention");
    override_op<InnerCall>(aten, inner + "_forward", Pass::kForward);
    override_op<InnerCall>(aten, inner + "_backward", Pass::kBackward);
  }
}

}  // namespace tilewave::binding
