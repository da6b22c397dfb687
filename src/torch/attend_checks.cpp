#include "attend_checks.h"

#include <ATen/ExpandUtils.h>

#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>

#include "call.h"

namespace tilewave::binding {
namespace {

using Problem = std::optional<std::string>;

Problem why_elsewhere(const char* name, const at::Tensor& tensor, const at::Tensor& q) {
  if (tensor.device() == q.device()) return std::nullopt;
  return c10::str(name, " is on device ", tensor.device(), ", but must be on the device of q, ",
                  q.device());
}

Problem why_inputs_conflict(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v) {
  if (!q.is_floating_point()) {
    return c10::str("q has dtype ", dtype_name(q), ", but must be floating-point");
  }
  for (const auto& [name, tensor] : {std::pair{"k", &k}, std::pair{"v", &v}}) {
    if (tensor->scalar_type() != q.scalar_type()) {
      return c10::str(name, " has dtype ", dtype_name(*tensor), ", but must have the dtype of q, ",
                      dtype_name(q));
    }
    if (auto problem = why_elsewhere(name, *tensor, q)) return problem;
    if (tensor->sym_size(0) != q.sym_size(0)) {
      return c10::str(name, " has batch ", tensor->sym_size(0), ", but must have the batch of q, ",
                      q.sym_size(0));
    }
  }
  if (k.sym_size(3) != q.sym_size(3)) {
    return c10::str("k has head_dim ", k.sym_size(3), ", but must have the head_dim of q, ",
                    q.sym_size(3));
  }
  for (const auto& [what, dim] : {std::pair{"heads", 1}, std::pair{"length", 2}}) {
    if (v.sym_size(dim) != k.sym_size(dim)) {
      return c10::str("v has ", what, " ", v.sym_size(dim), ", but must have the ", what, " of k, ",
                      k.sym_size(dim));
    }
  }
  const c10::SymInt heads = q.sym_size(1), kv_heads = k.sym_size(1);
  if (kv_heads != heads && (kv_heads == 0 || heads % kv_heads != 0)) {
    return c10::str("the heads of q (", heads, ") must be a multiple of the heads of k (", kv_heads,
                    ")");
  }
  return std::nullopt;
}

Problem why_numbers_are_invalid(const Operands& operands) {
  const Extras& extras = operands.extras;
  if (std::isnan(operands.dropout_p) || operands.dropout_p < 0 || operands.dropout_p > 1) {
    return c10::str("dropout_p is ", operands.dropout_p, ", but must be from 0 to 1");
  }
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
  const at::ScalarType dtype = mask.scalar_type();
  if (dtype != at::kBool && dtype != at::kFloat && dtype != q.scalar_type()) {
    return c10::str("mask has dtype ", dtype_name(mask),
                    ", but must be bool, float32 or the dtype of q, ", dtype_name(q));
  }
  const Shape scores{q.sym_size(0), q.sym_size(1), q.sym_size(2), operands.k.sym_size(2)};
  if (!at::is_expandable_to(mask.sym_sizes(), c10::SymIntArrayRef(scores))) {
    return c10::str("mask has shape ", mask.sym_sizes(),
                    ", but must broadcast to the shape of the scores, ",
                    c10::SymIntArrayRef(scores));
  }
  return why_elsewhere("mask", mask, q);
}

Problem why_sinks_are_invalid(const at::Tensor& sinks, const at::Tensor& q) {
  if (!sinks.is_floating_point() || sinks.dim() != 1 || sinks.sym_size(0) != q.sym_size(1)) {
    return c10::str("sinks is ", dtype_name(sinks), sinks.sym_sizes(),
                    ", but must have one floating-point entry for each of the ", q.sym_size(1),
                    " heads of q");
  }
  return why_elsewhere("sinks", sinks, q);
}

Problem why_starts_are_invalid(const char* name, const at::Tensor& starts, const at::Tensor& q) {
  const bool is_integer = starts.scalar_type() == at::kInt || starts.scalar_type() == at::kLong;
  if (!is_integer || starts.dim() != 1 || starts.sym_size(0) == 0) {
    return c10::str(name, " is ", dtype_name(starts), starts.sym_sizes(),
                    ", but must be int32 or int64, and 1-D with one entry more than there are "
                    "sequences");
  }
  return starts.is_cpu() ? std::nullopt : why_elsewhere(name, starts, q);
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
  Problem problem = why_inputs_conflict(q, k, v);
  if (!problem) problem = why_numbers_are_invalid(operands);
  if (!problem) problem = why_packing_is_invalid(extras, q);
  if (!problem && mask) problem = why_mask_is_invalid(*mask, operands);
  if (!problem && extras.sinks) problem = why_sinks_are_invalid(*extras.sinks, q);
  return problem;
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
