#include "attention/check/attend_checks.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>

#include "attention/call.h"
#include "attention/check/argument_rules.h"
#include "meter/streams.h"

namespace tilewave::binding {
namespace {

Problem why_inputs_conflict(const Operands& operands) {
  const Named q{.name = "q", .tensor = operands.q};
  const Named k{.name = "k", .tensor = operands.k};
  const Named v{.name = "v", .tensor = operands.v};
  if (!q.tensor.is_floating_point()) {
    return c10::str("q has dtype ", dtype_name(q.tensor), ", but must be floating-point");
  }
  for (const Named& other : {k, v}) {
    if (auto problem = why_unlike(other, q)) return problem;
    if (auto problem = why_size_differs("batch", 0, other, q)) return problem;
  }
  if (auto problem = why_size_differs("head_dim", 3, k, q)) return problem;
  if (auto problem = why_size_differs("heads", 1, v, k)) return problem;
  if (auto problem = why_size_differs("length", 2, v, k)) return problem;
  return why_heads_form_no_groups(k, q);
}

Problem why_numbers_are_invalid(const Operands& operands) {
  const Extras& extras = operands.extras;
  if (auto problem = why_dropout_is_invalid(operands.dropout_p)) return problem;
  if (operands.scale && !std::isfinite(*operands.scale)) {
    return c10::str("scale is ", *operands.scale, ", but must be finite");
  }
  using Float = std::numeric_limits<float>;
  const bool fits = extras.softcap >= Float::min() && extras.softcap <= Float::max();
  if (extras.softcap != 0 && !fits) {
    return c10::str("softcap is ", extras.softcap,
                    ", but must be a positive float32, or 0 or None");
  }
  for (const auto& [side, size] :
       {std::pair{"left", extras.left}, std::pair{"right", extras.right}}) {
    if (size && *size < 0) {
      return c10::str("window has ", *size, " on the ", side,
                      ", but each side must be 0 or more, or None for no limit");
    }
  }
  return std::nullopt;
}

Problem why_mask_is_invalid(const at::Tensor& mask, const Operands& operands) {
  const at::Tensor& q = operands.q;
  if (operands.extras.q_starts) return "mask cannot be combined with cu_seqlens_q";
  if (operands.extras.softcap != 0 && mask.requires_grad() && at::GradMode::is_enabled()) {
    return "a mask that requires a gradient cannot be combined with softcap";
  }
  const Shape scores{q.sym_size(0), q.sym_size(1), q.sym_size(2), operands.k.sym_size(2)};
  if (auto problem = why_mask_does_not_fit({"mask", mask}, {"q", q}, scores)) return problem;
  return why_elsewhere({"mask", mask}, {"q", q});
}

Problem why_sinks_are_invalid(const at::Tensor& sinks, const at::Tensor& q) {
  if (!sinks.is_floating_point() || sinks.dim() != 1 || sinks.sym_size(0) != q.sym_size(1)) {
    return c10::str("sinks is ", dtype_name(sinks), sinks.sym_sizes(),
                    ", but must have one floating-point entry for each of the ", q.sym_size(1),
                    " heads of q");
  }
  return why_elsewhere({"sinks", sinks}, {"q", q});
}

Problem why_starts_are_invalid(const char* name, const at::Tensor& starts, const at::Tensor& q) {
  const bool is_integer = starts.scalar_type() == at::kInt || starts.scalar_type() == at::kLong;
  if (!is_integer || starts.dim() != 1 || starts.sym_size(0) == 0) {
    return c10::str(name, " is ", dtype_name(starts), starts.sym_sizes(),
                    ", but must be int32 or int64, and 1-D with one entry more than there are "
                    "sequences");
  }
  return starts.is_cpu() ? std::nullopt : why_elsewhere({name, starts}, {"q", q});
}

Problem why_packing_is_invalid(const Extras& extras, const at::Tensor& q) {
  if (!extras.q_starts) {
    return extras.kv_starts ? Problem("cu_seqlens_k needs cu_seqlens_q") : std::nullopt;
  }
  const at::Tensor& q_starts = *extras.q_starts;
  if (auto problem = why_starts_are_invalid("cu_seqlens_q", q_starts, q)) return problem;
  const at::Tensor kv_starts = extras.kv_starts.value_or(q_starts);
  if (auto problem = why_starts_are_invalid("cu_seqlens_k", kv_starts, q)) return problem;
  if (kv_starts.sym_size(0) == q_starts.sym_size(0)) return std::nullopt;
  return c10::str("cu_seqlens_k has ", kv_starts.sym_size(0),
                  " entries, but must have as many as cu_seqlens_q, ", q_starts.sym_size(0));
}

std::vector<std::int64_t> entries_of(const at::Tensor& starts) {
  const at::Tensor here = starts.to(at::kCPU, at::kLong).contiguous();
  if (!is_transformed(here)) {
    const auto* first = here.const_data_ptr<std::int64_t>();
    return {first, first + here.numel()};
  }
  std::vector<std::int64_t> entries;
  for (const at::Tensor& entry : here.unbind()) entries.push_back(entry.item<std::int64_t>());
  return entries;
}

}  // namespace

std::optional<std::string> why_ranks_are_invalid(const Operands& operands) {
  const bool is_packed = operands.extras.q_starts.has_value();
  for (const auto& [name, tensor] :
       {std::pair{"q", &operands.q}, std::pair{"k", &operands.k}, std::pair{"v", &operands.v}}) {
    if (tensor->is_nested() || tensor->layout() != at::kStrided) {
      return c10::str(name, " is nested or sparse, but must be dense");
    }
    if (tensor->dim() != (is_packed ? 3 : 4)) {
      return c10::str(name, " has shape ", tensor->sym_sizes(),
                      ", but must be [batch, heads, length, dim], or with cu_seqlens_q, "
                      "[tokens, heads, dim]");
    }
  }
  return std::nullopt;
}

std::optional<std::string> why_operands_are_invalid(const Operands& operands) {
  const auto& [q, k, v, mask, dropout_p, causal, scale, extras] = operands;
  Problem problem = why_inputs_conflict(operands);
  if (!problem) problem = why_numbers_are_invalid(operands);
  if (!problem) problem = why_packing_is_invalid(extras, q);
  if (!problem && mask) problem = why_mask_is_invalid(*mask, operands);
  if (!problem && extras.sinks) problem = why_sinks_are_invalid(*extras.sinks, q);
  return problem;
}

bool is_readable(const at::Tensor& starts) {
  if (is_traced(starts) || starts.is_meta()) return false;
  if (!is_transformed(starts)) return !meter::is_capturing(starts.device());
  // A wrapper does not show what is inside it: maybe a fake tensor, or lengths that vmap varies.
  if (c10::impl::dispatch_mode_enabled()) return false;
  try {
    starts.select(0, 0).item();
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

std::vector<std::int64_t> checked_starts(const char* name, const at::Tensor& starts,
                                         std::int64_t tokens) {
  std::vector<std::int64_t> entries = entries_of(starts);
  std::int64_t least = 0;
  for (std::size_t index = 0; index < entries.size(); least = entries[index++]) {
    TORCH_CHECK_VALUE(entries[index] >= least && entries[index] <= tokens, "attention: ", name, "[",
                      index, "] is ", entries[index], ", but must be from ", least, " to ", tokens,
                      ": the entries may not decrease, be negative or pass the number of tokens");
  }
  return entries;
}

}  // namespace tilewave::binding
