// The operator behind tilewave.attention(). It sends a call to tilewave::attention, or hands it to
// PyTorch's unfused operators.
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/library.h>

#include <cstdint>
#include <limits>

#include "attend_checks.h"
#include "call.h"
#include "fold.h"
#include "ops.h"
#include "staging.h"
#include "stats.h"
#include "unfused.h"
#include "views.h"

namespace tilewave::binding {
namespace {

void refuse_if(const std::optional<std::string>& problem) {
  if (problem) C10_THROW_ERROR(ValueError, "attention: " + *problem);
}

// Autograd refuses to save a tensor that was made in inference mode.
at::Tensor savable(const at::Tensor& tensor) {
  return tensor.is_inference() && at::GradMode::is_enabled() ? tensor.clone() : tensor;
}

at::Tensor kernel_starts(const char* name, at::Tensor starts, const at::Tensor& tokens) {
  if (starts.is_cpu() && !at::isTensorSubclassLike(starts)) {
    checked_starts(name, starts, tokens.sym_size(2).guard_int(__FILE__, __LINE__));
  }
  if (starts.scalar_type() == at::kLong) {
    // An entry that is out of range stays so.
    starts = starts.clamp(-1, std::numeric_limits<std::int32_t>::max()).to(at::kInt);
  }
  // From pageable memory the copy is staged before this returns, with no wait for the device.
  const bool non_blocking =
      !at::isTensorSubclassLike(starts) && starts.is_cpu() && !starts.is_pinned();
  return savable(starts.to(tokens.device(), at::kInt, non_blocking));
}

Saved serve_operands(const Operands& operands, const Call& call) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, given] = operands;
  Extras extras = given;
  if (given.sinks) extras.sinks = savable(given.sinks->to(at::kFloat));
  if (given.q_starts) {
    extras.q_starts = kernel_starts("cu_seqlens_q", *given.q_starts, q);
    extras.kv_starts = kernel_starts("cu_seqlens_k", given.kv_starts.value_or(*given.q_starts), k);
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
  return unfused_attention(operands);
}

Saved attend(const Operands& operands) {
  refuse_if(why_ranks_are_invalid(operands));
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  if (!extras.q_starts) return attend_batch(operands);
  Saved saved =
      attend_batch({as_batch(q), as_batch(k), as_batch(v), mask, dropout_p, causal, scale, extras});
  saved.out = saved.out.squeeze(0).transpose(0, 1);
  saved.lse = saved.lse.squeeze(0);
  return saved;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(c10::str("attend(Tensor q, Tensor k, Tensor v, Tensor? mask, float dropout_p, "
                       "bool causal, float? scale, ",
                       kExtrasSchema, ") -> (Tensor out, Tensor lse)")
                  .c_str(),
              {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  for (const c10::DispatchKey key : {c10::DispatchKey::CompositeImplicitAutograd,
                                     c10::DispatchKey::FuncTorchBatchedDecomposition}) {
    library.impl("attend", key, TORCH_FN(Kernels::attend<attend>));
  }
}

}  // namespace tilewave::binding
