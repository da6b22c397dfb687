#include "attention/fallback/fused.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

#include "attention/autograd/nodes.h"
#include "attention/fallback/unfused.h"
#include "attention/masks.h"
#include "override/backend_restriction.h"

namespace tilewave::binding {
namespace {

// Leaves a call with no window, which is causal only if that hides a key. False if there is none
// that hides the same keys. A graph is not to be compiled again when a length passes the window.
bool drop_window(Call& call) {
  const std::optional<std::int64_t> left = std::exchange(call.window_left, std::nullopt);
  std::optional<std::int64_t> right = std::exchange(call.window_right, std::nullopt);
  if (call.causal) right = 0;
  const c10::SymInt q_len = call.q.sym_size(2), kv_len = call.k.sym_size(2);
  const c10::SymInt diagonal = call.bottom_right ? kv_len - q_len : 0;
  const auto is_known = [](const c10::SymBool& fact) { return fact.maybe_as_bool() == true; };
  if (left && !is_known((diagonal + q_len - 1).sym_le(*left))) return false;
  call.causal = right && !is_known((kv_len - 1 - diagonal).sym_le(*right));
  if (call.causal && right != 0) return false;
  call.bottom_right = call.causal && diagonal != 0;
  // PyTorch's kernels give NaN to a query before the first key.
  return !call.bottom_right || (call.q.is_cuda() && diagonal > 0);
}

at::SDPBackend backend_of(Call call) {
  call.causal &= !call.bottom_right;
  // Straight to the device's kernel, so that no trace records the question.
  const auto choose = [&](const auto&... arguments) {
    const auto key = call.q.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    return at::_ops::_fused_sdp_choice::redispatch(c10::DispatchKeySet(key), arguments...);
  };
  return static_cast<at::SDPBackend>(call.pass_to(choose));
}

// PyTorch's function aligns a causal mask to the top left, but two of its operators need not.
std::optional<at::Tensor> attend_on(at::SDPBackend backend, const Call& call) {
  if (backend == at::SDPBackend::math) return std::nullopt;
  if (!call.bottom_right) return call.pass_to(at::native::scaled_dot_product_attention);
  if (backend == at::SDPBackend::flash_attention) {
    return std::get<0>(at::_scaled_dot_product_flash_attention(
        call.q, call.k, call.v, call.dropout_p, true, /*return_debug_mask=*/false, call.scale));
  }
  if (backend != at::SDPBackend::efficient_attention) return std::nullopt;
  if (is_traced(call.q) && call.needs_backward()) return std::nullopt;  // PyTorch cannot trace it.
  constexpr std::int64_t kCausalFromBottomRight = 2;
  return std::get<0>(at::_efficient_attention_forward(
                         call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2), {},
                         {}, {}, {}, {}, call.dropout_p, kCausalFromBottomRight,
                         /*compute_log_sumexp=*/call.needs_backward(), call.scale))
      .transpose(1, 2);
}

// These steps reshape a call for PyTorch's kernels, without changing its result.

// Fused kernels scale their stand-in for a hidden score too.
void make_scale_positive(Call& call) {
  const double scale = call.scale_or_default();
  if (scale <= 0) call.q = call.q.mul(scale == 0 ? 0 : -1);
  call.scale = scale == 0 ? 1 : std::abs(scale);
}

// Fused kernels lose a row whose entries are all huge, as a row of finfo.min: their lse rounds
// its sum away. So the row's largest entry is taken out. If that would have absorbed the scores,
// they are made 0 instead, in a way that still passes their gradient to q and to k.
void level_rows(Call& call) {
  at::Tensor &q = call.q, &k = call.k, &bias = call.mask;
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
void align(Call& call) {
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v}) {
    const auto is_aligned = [&](const c10::SymInt& step) {
      return step * tensor->element_size() % 16 == 0;
    };
    const bool is_readable =
        tensor->sym_stride(3) == 1 &&
        (tensor->is_cpu() || (is_aligned(tensor->sym_storage_offset()) &&
                              std::ranges::all_of(tensor->sym_strides().slice(0, 3), is_aligned)));
    if (!is_readable) *tensor = tensor->clone(at::MemoryFormat::Contiguous);
  }
}

// Columns of zeros change neither scores nor results. Only the CPU's kernel needs equal dims.
void pad_dims(Call& call) {
  const auto dim = [](const at::Tensor& t) { return t.sym_size(3).guard_int(__FILE__, __LINE__); };
  const std::int64_t widest = std::max(dim(call.q), dim(call.v));
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v}) {
    const std::int64_t padding =
        (call.q.is_cpu() ? widest : padded_dim(dim(*tensor))) - dim(*tensor);
    if (padding > 0) *tensor = at::constant_pad_nd(*tensor, {0, padding});
  }
}

}  // namespace

bool has_fused_options(const Call& call) {
  bool is_fusable = call.dropout_p != 1 && !only_math_is_allowed();
  for_each_option([&](const auto& option) {
    is_fusable &= option.trait == Trait::kFusable || !option.is_on(call);
  });
  if (!is_fusable) return false;
  const bool is_learned = call.mask.defined() && call.mask.requires_grad();
  if (call.q.is_cpu()) return call.dropout_p == 0 && !is_learned;
  // Only PyTorch's own setting makes its kernels deterministic.
  return call.q.is_cuda() && call.q.scalar_type() != at::kDouble &&
         (!call.deterministic || at::globalContext().deterministicAlgorithms());
}

std::optional<at::Tensor> fused_attention(const Call& call) {
  const at::Tensor &q = call.q, &mask = call.mask;
  if (call.is_packed() || !has_fused_options(call)) return std::nullopt;
  if (q.sym_numel() == 0 || call.k.sym_numel() == 0 || call.v.sym_numel() == 0) return std::nullopt;
  Call stock = call;
  if (!drop_window(stock)) return std::nullopt;
  make_scale_positive(stock);
  if (mask.defined()) {
    // A row's largest entry would have to be found among those that the row sees, and torch 2.16
    // refuses even a boolean mask beside is_causal.
    if (stock.causal) return std::nullopt;
    stock.mask = additive_mask(mask.requires_grad() ? mask : unexpanded(mask, 4), q);
    // On a GPU, a float32 mask keeps its bits only in a float32 call.
    const at::ScalarType dtype = c10::promoteTypes(stock.mask.scalar_type(), q.scalar_type());
    stock.mask = stock.mask.to(dtype);
    for (at::Tensor* tensor : {&stock.q, &stock.k, &stock.v}) {
      if (q.is_cuda()) *tensor = tensor->to(dtype);
    }
    if (mask.is_floating_point()) level_rows(stock);
    if (stock.mask.sym_size(3) != call.k.sym_size(2)) return std::nullopt;  // It would be expanded.
    if (stock.mask.sym_stride(3) != 1) stock.mask = stock.mask.contiguous();
  }
  pad_dims(stock);
  align(stock);

  // With the math backend allowed, PyTorch answers that it has no fused kernel, and does not raise.
  std::optional<LiftedRestriction> lifted;
  if (!at::globalContext().userEnabledMathSDP()) lifted.emplace();
  stock.enable_gqa = q.sym_size(1) != call.k.sym_size(1);
  if (stock.enable_gqa && backend_of(stock) == at::SDPBackend::math) {
    stock.k = repeat_groups(stock.k, q.sym_size(1));
    stock.v = repeat_groups(stock.v, q.sym_size(1));
    stock.enable_gqa = false;
  }
  const std::optional<at::Tensor> found = attend_on(backend_of(stock), stock);
  if (!found) return std::nullopt;
  at::Tensor out = with_second_derivative(stock, *found);
  // The backward pass of a slice makes a copy, even of a whole tensor.
  if (out.sym_size(3) != call.v.sym_size(3)) out = out.slice_symint(3, 0, call.v.sym_size(3));
  return in_order_of(q, out.to(q.scalar_type()));
}

}  // namespace tilewave::binding
