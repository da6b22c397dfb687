// The operator behind tilewave.attention(). It sends a call to tilewave::attention, or hands it to
// PyTorch's operators.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cstdint>
#include <limits>

#include "attention/call.h"
#include "attention/check/attend_checks.h"
#include "attention/compiler.h"
#include "attention/fallback/fallback.h"
#include "attention/fold.h"
#include "attention/ops.h"
#include "attention/staging.h"
#include "common/stats.h"
#include "common/views.h"

namespace tilewave::binding {
namespace {

void refuse_if(const std::optional<std::string>& problem) {
  if (problem) C10_THROW_ERROR(ValueError, "attention: " + *problem);
}

// Autograd refuses to save a tensor that was made in inference mode.
at::Tensor savable(const at::Tensor& tensor) {
  return tensor.is_inference() && at::GradMode::is_enabled() ? tensor.clone() : tensor;
}

using Tokens = std::optional<c10::SymInt>;

// Takes lengths from the CPU, and checks them for each side whose number of tokens is given. It is
// an operator so that no compiler drops the first copy, which is pageable: the transfer has read it
// when this returns, with no wait for the device. The caller's tensor may be pinned, and rewritten.
at::Tensor upload_starts(const at::Tensor& starts, Tokens q_tokens, Tokens kv_tokens,
                         c10::Device device) {
  if (q_tokens) checked_starts("cu_seqlens_q", starts, q_tokens->guard_int(__FILE__, __LINE__));
  if (kv_tokens) checked_starts("cu_seqlens_k", starts, kv_tokens->guard_int(__FILE__, __LINE__));
  return starts.to(at::kInt, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous)
      .to(device, at::kInt, /*non_blocking=*/true);
}

at::Tensor kernel_starts(const at::Tensor& starts, const Tokens& q_tokens, const Tokens& kv_tokens,
                         c10::Device device) {
  if (starts.is_cpu()) {
    static const auto upload = c10::Dispatcher::singleton()
                                   .findSchemaOrThrow("tilewave::_upload_starts", "")
                                   .typed<decltype(upload_starts)>();
    return upload.call(starts, q_tokens, kv_tokens, device);
  }
  if (starts.scalar_type() == at::kInt) return savable(starts);
  // An entry that is out of range stays so.
  return starts.clamp(-1, std::numeric_limits<std::int32_t>::max()).to(at::kInt);
}

Saved serve_operands(const Operands& operands, const Call& call) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, given] = operands;
  Extras extras = given;
  if (given.sinks) extras.sinks = savable(given.sinks->to(at::kFloat));
  if (given.q_starts) {
    if (!given.kv_starts || given.kv_starts->is_same(*given.q_starts)) {
      extras.q_starts = kernel_starts(*given.q_starts, q.sym_size(2), k.sym_size(2), q.device());
      extras.kv_starts = extras.q_starts;
    } else {
      extras.q_starts = kernel_starts(*given.q_starts, q.sym_size(2), std::nullopt, q.device());
      extras.kv_starts = kernel_starts(*given.kv_starts, std::nullopt, k.sym_size(2), q.device());
    }
  }
  return stage_and_attend({q, k, v, kernel_mask(call), dropout_p, causal, scale, extras});
}

Saved attend_batch(const Operands& operands) {
  refuse_if(why_operands_are_invalid(operands));
  const Call call{.query = operands.q,
                  .key = operands.k,
                  .value = operands.v,
                  .attn_mask = operands.mask,
                  .scale = operands.scale};
  std::optional<std::string> reason = why_not_own_op(call);
  if (const auto& sinks = operands.extras.sinks; !reason && sinks)
    reason = why_no_derivative(*sinks);
  if (!reason) return serve_operands(operands, call);
  count_direct_hand_back(operands.q, *reason);
  Extras extras = operands.extras;
  for (auto* tensor : {&extras.sinks, &extras.q_starts, &extras.kv_starts}) {
    if (*tensor) *tensor = savable(**tensor);
  }
  const auto& [q, k, v, mask, dropout_p, causal, scale, given] = operands;
  return fallback_attention({q, k, v, kernel_mask(call), dropout_p, causal, scale, extras});
}

Saved attend(const Operands& operands) {
  refuse_if(why_ranks_are_invalid(operands));
  note_own_trace();
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  if (!extras.q_starts) return attend_batch(operands);
  Saved saved =
      attend_batch({as_batch(q), as_batch(k), as_batch(v), mask, dropout_p, causal, scale, extras});
  saved.out = saved.out.squeeze(0).transpose(0, 1);
  saved.lse = saved.lse.squeeze(0);
  return saved;
}

// One element if the kernels take these 4-D tensors, or else none: a trace can branch on a size.
at::Tensor one_if_served(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
                         std::optional<double> scale) {
  const bool is_cast =
      at::autocast::is_autocast_enabled(at::kCUDA) && at::autocast::is_eligible(q, at::kCUDA);
  const at::Tensor cast =
      is_cast ? q.slice(2, 0, 0).to(at::autocast::get_autocast_dtype(at::kCUDA)) : q;
  const std::optional<at::Tensor> no_mask;
  const bool is_served =
      !why_not_own_op({.query = cast, .key = k, .value = v, .attn_mask = no_mask, .scale = scale});
  return at::empty({is_served ? 1 : 0}, at::TensorOptions(at::kCPU).dtype(at::kBool));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(c10::str("attend(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, "
                       "bool causal, float? scale, ",
                       kExtrasSchema, ") -> (Tensor out, Tensor lse)")
                  .c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  library.def("_one_if_served(Tensor q, Tensor k, Tensor v, float? scale) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.def(
      "_upload_starts(Tensor starts, SymInt? q_tokens, SymInt? kv_tokens, Device device) -> Tensor",
      {at::Tag::pt2_compliant_tag, at::Tag::cudagraph_unsafe});
  library.impl("_upload_starts", c10::DispatchKey::CPU, TORCH_FN(upload_starts));
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl("attend", key, TORCH_FN(Kernels::attend<attend>));
    library.impl("_one_if_served", key, TORCH_FN(one_if_served));
  }
}

}  // namespace tilewave::binding
