#include "attention/fallback/fused.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "attention/autograd.h"
#include "attention/call.h"
#include "attention/fallback/unfused.h"
#include "attention/stock_mask.h"
#include "common/views.h"
#include "override/backend_restriction.h"

namespace tilewave::binding {
namespace {

// The value of PyTorch's is_causal that hides just what the call's band hides, if there is one.
std::optional<bool> band_as_causal(const Operands& operands) {
  const Extras& extras = operands.extras;
  const std::optional<std::int64_t> right = operands.causal ? 0 : extras.right;
  if (!extras.left && !right) return false;
  const c10::SymInt q_len = operands.q.sym_size(2), kv_len = operands.k.sym_size(2);
  const c10::SymInt diagonal = extras.bottom_right ? kv_len - q_len : 0;
  // A graph is not to be compiled again when a length passes the window.
  const auto is_known = [](const c10::SymBool& fact) { return fact.maybe_as_bool() == true; };
  if (extras.left && !is_known((diagonal + q_len - 1).sym_le(*extras.left))) return std::nullopt;
  if (!right || is_known((kv_len - 1 - diagonal).sym_le(*right))) return false;
  return right == 0 && diagonal == 0 ? std::optional(true) : std::nullopt;
}

// The operands of PyTorch's call. Each step reshapes them without changing the result.
struct StockCall {
  at::Tensor q, k, v;
  std::optional<at::Tensor> mask;
  double dropout_p;
  bool causal;
  double scale;

  Call call() const {
    return {q, k, v, mask, dropout_p, causal, scale, q.sym_size(1) != k.sym_size(1)};
  }

  bool is_fused() const {
    // Straight to the device's kernel, so that no trace records the question.
    const auto choose = [&](const auto&... arguments) {
      const auto key = q.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
      return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(key), arguments...);
    };
    return call().pass_to(choose) != static_cast<std::int64_t>(at::SDPBackend::math);
  }

  // Fused kernels scale their stand-in for a hidden score too.
  void make_scale_positive() {
    if (scale > 0) return;
    q = q.mul(scale == 0 ? 0 : -1);
    scale = scale == 0 ? 1 : -scale;
  }

  // Fused kernels lose a row whose entries are all huge, as a row of finfo.min: their lse rounds
  // its sum away. So the row's largest entry is taken out. If that would have absorbed the scores,
  // they are made 0 instead, in a way that still passes their gradient to q and to k.
  void level_rows_of(at::Tensor& bias) {
    const at::Tensor largest = bias.detach().amax(3, /*keepdim=*/true).nan_to_num(0, 0, 0);
    const at::Tensor is_huge = largest.abs().gt(1024);
    if (bias.is_cpu() && !is_traced(bias) && !is_huge.any().item<bool>()) return;
    bias = bias.sub(largest.mul(is_huge));
    if (bias.scalar_type() == at::kHalf) return;
    const at::Tensor absorbs = largest.abs().gt(0x1p60);
    const at::Tensor absorbed = at::where(absorbs, q.detach(), 0);
    q = q.sub(absorbed);
    if (!k.requires_grad() || !at::GradMode::is_enabled()) return;
    q = at::cat({q, absorbed}, 3);
    k = at::cat({k, k.sub(k.detach())}, 3);
  }

  // cuDNN reads a tensor that is not aligned as if it were.
  void align() {
    for (at::Tensor* tensor : {&q, &k, &v}) {
      const auto is_aligned = [&](const c10::SymInt& step) {
        return step * tensor->element_size() % 16 == 0;
      };
      const bool is_readable =
          tensor->sym_stride(3) == 1 &&
          (tensor->is_cpu() ||
           (is_aligned(tensor->sym_storage_offset()) &&
            std::ranges::all_of(tensor->sym_strides().slice(0, 3), is_aligned)));
      if (!is_readable) *tensor = tensor->clone(at::MemoryFormat::Contiguous);
    }
  }

  // Columns of zeros change neither scores nor results. Only the CPU's kernel needs equal dims.
  void pad_dims() {
    const auto dim = [](const at::Tensor& t) {
      return t.sym_size(3).guard_int(__FILE__, __LINE__);
    };
    const std::int64_t widest = std::max(dim(q), dim(v));
    for (at::Tensor* tensor : {&q, &k, &v}) {
      const std::int64_t padding = (q.is_cpu() ? widest : padded_dim(dim(*tensor))) - dim(*tensor);
      if (padding > 0) *tensor = at::constant_pad_nd(*tensor, {0, padding});
    }
  }
};

}  // namespace

bool has_fused_options(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  if (extras.softcap != 0 || extras.sinks || extras.differentiable_lse || dropout_p == 1) {
    return false;
  }
  if (only_math_is_allowed()) return false;
  if (q.is_cpu()) return dropout_p == 0 && !(mask && mask->requires_grad());
  // Only PyTorch's own setting makes its kernels deterministic.
  return q.is_cuda() && q.scalar_type() != at::kDouble &&
         (!extras.deterministic || at::globalContext().deterministicAlgorithms());
}

std::optional<at::Tensor> fused_attention(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  if (extras.q_starts || !has_fused_options(operands)) return std::nullopt;
  if (q.sym_numel() == 0 || k.sym_numel() == 0 || v.sym_numel() == 0) return std::nullopt;
  const std::optional<bool> is_causal = band_as_causal(operands);
  // A row's largest entry would have to be found among those that the row sees.
  if (!is_causal || (*is_causal && mask && mask->is_floating_point())) return std::nullopt;

  StockCall stock{q, k, v, std::nullopt, dropout_p, *is_causal, scale_of(operands)};
  stock.make_scale_positive();
  if (mask) {
    at::Tensor bias = additive_mask(mask->requires_grad() ? *mask : unexpanded(*mask, 4), q);
    // A float32 mask keeps its bits only in a float32 call.
    const at::ScalarType dtype = c10::promoteTypes(bias.scalar_type(), q.scalar_type());
    for (at::Tensor* tensor : {&stock.q, &stock.k, &stock.v, &bias}) *tensor = tensor->to(dtype);
    if (mask->is_floating_point()) stock.level_rows_of(bias);
    if (bias.sym_size(3) != k.sym_size(2)) return std::nullopt;  // It would have to be expanded.
    stock.mask = bias.sym_stride(3) == 1 ? bias : bias.contiguous();
  }
  stock.pad_dims();
  stock.align();

  // With the math backend allowed, PyTorch answers that it has no fused kernel, and does not raise.
  std::optional<LiftedRestriction> lifted;
  if (!at::globalContext().userEnabledMathSDP()) lifted.emplace();
  if (!stock.is_fused()) {
    stock.k = repeat_groups(stock.k, q.sym_size(1));
    stock.v = repeat_groups(stock.v, q.sym_size(1));
    if (!stock.is_fused()) return std::nullopt;
  }
  at::Tensor out = with_second_derivative(
      {stock.q, stock.k, stock.v, stock.mask, dropout_p, stock.causal, stock.scale},
      stock.call().pass_to(at::native::scaled_dot_product_attention));
  // The backward pass of a slice makes a copy, even of a whole tensor.
  if (out.sym_size(3) != v.sym_size(3)) out = out.slice_symint(3, 0, v.sym_size(3));
  return in_order_of(q, out.to(q.scalar_type()));
}

}  // namespace tilewave::binding
