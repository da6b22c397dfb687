// The operator behind tilewave.attention(), and a form of it for sequences that are known by their
// tokens' ids. Each sends a call to tilewave::attention, or to the fallback.
#include <ATen/ops/arange.h>
#include <ATen/ops/searchsorted.h>
#include <torch/library.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "attention/check.h"
#include "attention/compiler.h"
#include "attention/counts.h"
#include "attention/fallback/fallback.h"
#include "attention/fallback/unfused.h"
#include "attention/fold.h"
#include "attention/lengths.h"
#include "attention/masks.h"
#include "attention/ops.h"
#include "attention/staging.h"
#include "attention/transforms.h"

namespace tilewave::binding {
namespace {

// For q, k and v as the caller gave them.
void check_ranks(const Call& call) {
  for (const auto& [name, tensor] :
       {std::pair{"q", &call.q}, std::pair{"k", &call.k}, std::pair{"v", &call.v}}) {
    TORCH_CHECK_VALUE(!tensor->is_nested() && tensor->layout() == at::kStrided, "attention: ", name,
                      " is nested or sparse, but must be dense");
    TORCH_CHECK_VALUE(tensor->dim() == (call.is_packed() ? 3 : 4), "attention: ", name,
                      " has shape ", tensor->sym_sizes(),
                      ", but must be [batch, heads, length, dim], or with cu_seqlens_q, "
                      "[tokens, heads, dim]");
  }
}

// With `ids`, the kernels take the call, and it has no mask.
Saved attend_batch(Call call, const at::Tensor& ids = {}) {
  if (const Problem problem = why_invalid(call, Function::kTilewave)) {
    C10_THROW_ERROR(ValueError, "attention: " + *problem);
  }
  const Problem reason = why_not_own_op(call);
  if (reason) count_direct_hand_back(call.q, *reason);
  // Layers share a mask, but not its summary. The fallback meters its own calls.
  const bool shares_mask = !reason && call.mask.defined();
  const meter::AttentionScope scope = shares_mask ? metered(call) : meter::AttentionScope();
  call.mask = ids.defined() ? summary_of_sequences(ids) : kernel_mask(call);
  // Autograd refuses to save a tensor that was made in inference mode.
  for (at::Tensor* tensor : {&call.sinks, &call.q_starts, &call.kv_starts}) {
    if (tensor->defined() && tensor->is_inference() && at::GradMode::is_enabled()) {
      *tensor = tensor->clone();
    }
  }
  if (at::Tensor& slopes = call.alibi_slopes; slopes.defined()) {
    slopes = own_copy((slopes.dim() == 1 ? slopes.unsqueeze(0) : slopes).detach().to(at::kFloat));
  }
  if (!call.kv_starts.defined()) call.kv_starts = call.q_starts;
  if (reason) return fallback_attention(call);
  if (call.sinks.defined()) call.sinks = call.sinks.to(at::kFloat);
  if (call.is_packed()) put_starts_on_device(call);
  return stage_and_attend(call);
}

Saved attend(Call call) {
  check_ranks(call);
  note_own_trace();
  if (is_in_vmap() && call.dropout_p != 0) {
    call.q = as_mapped(call.q);
  } else if (is_in_vmap()) {  // The dispatcher knows whether anything is mapped.
    static const auto op = find_op<Kernels::attend<attend>>("tilewave::attend");
    const c10::impl::ExcludeDispatchKeyGuard no_mode(c10::DispatchKey::FuncTorchVmapMode);
    auto [out, lse] = Kernels::spread(op, std::tuple(), call);
    return {std::move(out), std::move(lse)};
  }
  if (!call.is_packed()) return attend_batch(std::move(call));
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v}) *tensor = as_batch(*tensor);
  const Saved saved = attend_batch(std::move(call));
  return {.out = saved.out.squeeze(0).transpose(0, 1), .lse = saved.lse.squeeze(0)};
}

// For the fallback: the rows of a valid call, laid end to end as packed sequences.
at::Tensor attend_end_to_end(Call call, const at::Tensor& ids) {
  const c10::SymInt batch = call.q.sym_size(0), length = call.q.sym_size(2);
  const at::Tensor rows = ids.expand_symint({batch, length});
  const at::Tensor numbers = rows.diff(1, 1, rows.slice(1, 0, 1).sub(1)).ne(0).flatten().cumsum(0);
  const bool is_counted = !is_traced(ids) && is_readable(ids);
  const c10::SymInt sequences = is_counted ? numbers[-1].item<std::int64_t>() : batch * length;
  call.q_starts = at::searchsorted(numbers, at::arange(1, sequences + 2, numbers.options()));
  for (at::Tensor* tensor : {&call.q, &call.k, &call.v}) {
    *tensor = tensor->transpose(1, 2).flatten(0, 1);
  }
  return attend(std::move(call)).out.unflatten_symint(0, {batch, length}).transpose(1, 2);
}

// A query sees only the keys with its own id. `ids` is [batch or 1, tokens], and never falls along
// a row. For the kernels, the mask that says so is never made.
Saved attend_by_ids(Call call, const at::Tensor& ids) {
  // Up to here a row's mask takes at most 16 MiB, and is the fallback's fastest way.
  constexpr std::int64_t kLongestMaskedRow = 4096;
  check_ranks(call);
  if (!is_under_a_transform() && !why_invalid(call, Function::kTilewave) && ids.sym_numel() != 0) {
    if (!why_not_own_op(call)) {
      note_own_trace();
      return attend_batch(std::move(call), ids);
    }
    if (ids.sym_size(1) > kLongestMaskedRow) {
      return {attend_end_to_end(call, ids), no_lse(call.q)};
    }
  }
  call.mask = ids.unsqueeze(2).eq(ids.unsqueeze(1)).unsqueeze(1);
  return attend(std::move(call));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  const std::vector tags{at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded};
  define_with_options(library, "attend(", ") -> (Tensor out, Tensor lse)", tags);
  define_with_options(library, "_attend_by_ids(", ", Tensor? ids=None) -> (Tensor out, Tensor lse)",
                      tags);
  cast_options_under_autocast(library, "attend");
  cast_options_under_autocast(library, "_attend_by_ids");
  for (const c10::DispatchKey key : kCompositeKeys) {
    library.impl("attend", key, TORCH_FN(Kernels::attend<attend>));
    library.impl("_attend_by_ids", key, TORCH_FN(Kernels::fallback<attend_by_ids>));
  }
}

}  // namespace tilewave::binding
