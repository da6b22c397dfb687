#include "attention/check.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <utility>

#include "attention/launch.h"

namespace tilewave::binding {
namespace {

using Float = std::numeric_limits<float>;

struct Named {
  const char* name;
  const at::Tensor& tensor;
};

bool has_finite_scale(const Call& call) { return std::abs(call.scale.value_or(1)) <= Float::max(); }

Problem why_elsewhere(const Named& other, const Named& q) {
  if (other.tensor.device() == q.tensor.device()) return std::nullopt;
  return c10::str(other.name, " is on device ", other.tensor.device(),
                  ", but must be on the device of ", q.name, ", ", q.tensor.device());
}

// In dtype or device.
Problem why_unlike(const Named& other, const Named& q) {
  if (other.tensor.scalar_type() == q.tensor.scalar_type()) return why_elsewhere(other, q);
  return c10::str(other.name, " has dtype ", dtype_name(other.tensor),
                  ", but must have the dtype of ", q.name, ", ", dtype_name(q.tensor));
}

// `size` is the name of dimension `dim`, such as "length".
Problem why_size_differs(const char* size, int dim, const Named& other, const Named& model) {
  const c10::SymInt found = other.tensor.sym_size(dim);
  const c10::SymInt wanted = model.tensor.sym_size(dim);
  if (found == wanted) return std::nullopt;
  return c10::str(other.name, " has ", size, " ", found, ", but must have the ", size, " of ",
                  model.name, ", ", wanted);
}

// Broadcasts `sizes` into `shape`. False, with `shape` unchanged, if they conflict.
bool broadcast_into(Shape& shape, c10::SymIntArrayRef sizes) {
  if (sizes.equals(shape)) return true;
  Shape result(std::max(shape.size(), sizes.size()), 1);
  std::ranges::copy_backward(shape, result.end());
  const std::size_t offset = result.size() - sizes.size();
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    c10::SymInt& size = result[offset + dim];
    if (size == 1) {
      size = sizes[dim];
    } else if (sizes[dim] != 1 && sizes[dim] != size) {
      return false;
    }
  }
  shape = std::move(result);
  return true;
}

// The sizes before length and head dim. Grouped heads count as those of the query.
Shape leading_sizes(const at::Tensor& tensor, const Call& call) {
  Shape sizes(tensor.sym_sizes().slice(0, tensor.dim() - 2));
  if (call.enable_gqa) sizes.back() = call.q.sym_size(-3);
  return sizes;
}

// Also broadcasts the leading sizes of a key or value into `leading`.
Problem why_heads_or_batch_conflict(const Named& other, const Named& q, const Call& call,
                                    Shape& leading) {
  if (call.enable_gqa) {
    const c10::SymInt heads = call.q.sym_size(-3), kv_heads = other.tensor.sym_size(-3);
    if (kv_heads != heads && (kv_heads == 0 || heads % kv_heads != 0)) {
      return c10::str("the heads of ", q.name, " (", heads, ") must be a multiple of the heads of ",
                      other.name, " (", kv_heads, ")");
    }
  }
  if (broadcast_into(leading, leading_sizes(other.tensor, call))) return std::nullopt;
  return c10::str(other.name, " has shape ", other.tensor.sym_sizes(),
                  ", but its batch and heads must equal or broadcast with ",
                  c10::SymIntArrayRef(leading), " (query has shape ", call.q.sym_sizes(), ")",
                  call.enable_gqa ? "" : "; grouped heads need enable_gqa=True");
}

Problem why_mask_is_invalid(const Named& mask, const Named& q, const Call& call, Shape scores) {
  if (call.is_packed()) return "mask cannot be combined with cu_seqlens_q";
  if (call.softcap != 0 && call.mask.requires_grad() && at::GradMode::is_enabled()) {
    return "a mask that requires a gradient cannot be combined with softcap";
  }
  const at::ScalarType dtype = call.mask.scalar_type();
  if (dtype != at::kBool && dtype != at::kFloat && dtype != call.q.scalar_type()) {
    return c10::str(mask.name, " has dtype ", dtype_name(call.mask),
                    ", but must be bool, float32 or the dtype of ", q.name, ", ",
                    dtype_name(call.q));
  }
  scores.append({call.q.sym_size(-2), call.k.sym_size(-2)});
  if (!at::is_expandable_to(call.mask.sym_sizes(), c10::SymIntArrayRef(scores))) {
    return c10::str(mask.name, " has shape ", call.mask.sym_sizes(),
                    ", but must broadcast to the shape of the scores, ",
                    c10::SymIntArrayRef(scores));
  }
  const bool is_host_scalar = call.mask.dim() == 0 && call.mask.is_cpu();
  return is_host_scalar ? std::nullopt : why_elsewhere(mask, q);
}

Problem why_starts_are_invalid(const Named& starts, const Named& q) {
  const at::Tensor& tensor = starts.tensor;
  const bool is_integer = tensor.scalar_type() == at::kInt || tensor.scalar_type() == at::kLong;
  if (!is_integer || tensor.dim() != 1 || tensor.sym_size(0) == 0) {
    return c10::str(starts.name, " is ", dtype_name(tensor), tensor.sym_sizes(),
                    ", but must be int32 or int64, and 1-D with one entry more than there are "
                    "sequences");
  }
  return tensor.is_cpu() ? std::nullopt : why_elsewhere(starts, q);
}

Problem why_packing_is_invalid(const Call& call, const Named& q) {
  const at::Tensor &q_starts = call.q_starts, &kv_starts = call.kv_starts;
  if (!call.is_packed()) {
    return kv_starts.defined() ? Problem("cu_seqlens_k needs cu_seqlens_q") : std::nullopt;
  }
  if (auto problem = why_starts_are_invalid({"cu_seqlens_q", q_starts}, q)) return problem;
  if (!kv_starts.defined()) return std::nullopt;
  if (auto problem = why_starts_are_invalid({"cu_seqlens_k", kv_starts}, q)) return problem;
  if (kv_starts.sym_size(0) == q_starts.sym_size(0)) return std::nullopt;
  return c10::str("cu_seqlens_k has ", kv_starts.sym_size(0),
                  " entries, but must have as many as cu_seqlens_q, ", q_starts.sym_size(0));
}

Problem why_slopes_are_invalid(const Call& call, const Named& q) {
  const at::Tensor& slopes = call.alibi_slopes;
  const Shape whole{call.sequences(), call.q.sym_size(1)};
  if (!slopes.is_floating_point() || slopes.dim() == 0 || slopes.sym_size(-1) != whole[1] ||
      !at::is_expandable_to(slopes.sym_sizes(), c10::SymIntArrayRef(whole))) {
    return c10::str("alibi_slopes is ", dtype_name(slopes), slopes.sym_sizes(),
                    ", but must be floating-point and [heads] or [sequences, heads], which is ",
                    c10::SymIntArrayRef(whole));
  }
  if (slopes.requires_grad() && at::GradMode::is_enabled()) {
    return "alibi_slopes requires a gradient, but gets none; detach it, or pass the bias as mask";
  }
  return why_elsewhere({"alibi_slopes", slopes}, q);
}

// The rules of tilewave.attention() alone, which has more options and broadcasts only the mask.
Problem why_own_arguments_are_invalid(const Call& call, const Named& q, const Named& k,
                                      const Named& v) {
  if (!call.q.is_floating_point()) {
    return c10::str("q has dtype ", dtype_name(call.q), ", but must be floating-point");
  }
  if (auto problem = why_size_differs("batch", 0, k, q)) return problem;
  if (auto problem = why_size_differs("batch", 0, v, q)) return problem;
  if (auto problem = why_size_differs("heads", 1, v, k)) return problem;
  if (call.scale && !has_finite_scale(call)) {
    return c10::str("scale is ", *call.scale, ", but must be finite, in float32 too");
  }
  const bool softcap_fits = call.softcap >= Float::min() && call.softcap <= Float::max();
  if (call.softcap != 0 && !softcap_fits) {
    return c10::str("softcap is ", call.softcap, ", but must be a positive float32, or 0 or None");
  }
  for (const auto& [side, size] :
       {std::pair{"left", call.window_left}, std::pair{"right", call.window_right}}) {
    if (size && *size < 0) {
      return c10::str("window has ", *size, " on the ", side,
                      ", but each side must be 0 or more, or None for no limit");
    }
  }
  if (const at::Tensor& sinks = call.sinks; sinks.defined()) {
    if (!sinks.is_floating_point() || sinks.dim() != 1 || sinks.sym_size(0) != call.q.sym_size(1)) {
      return c10::str("sinks is ", dtype_name(sinks), sinks.sym_sizes(),
                      ", but must have one floating-point entry for each of the ",
                      call.q.sym_size(1), " heads of q");
    }
    if (auto problem = why_elsewhere({"sinks", sinks}, q)) return problem;
  }
  if (auto problem = why_packing_is_invalid(call, q)) return problem;
  return call.alibi_slopes.defined() ? why_slopes_are_invalid(call, q) : std::nullopt;
}

}  // namespace

Problem why_invalid(const Call& call, Function function) {
  const bool is_own = function == Function::kTilewave;
  if (call.any_input([](const at::Tensor& t) { return t.is_nested(); })) {
    return is_own ? Problem("mask and sinks must not be nested") : std::nullopt;
  }
  const Named q{is_own ? "q" : "query", call.q};
  const Named k{is_own ? "k" : "key", call.k};
  const Named v{is_own ? "v" : "value", call.v};

  const int least_rank = call.enable_gqa ? 3 : 2;
  for (const Named& input : {q, k, v}) {
    if (auto problem = why_unlike(input, q)) return problem;
    if (input.tensor.dim() < least_rank) {
      return c10::str(input.name, " has shape ", input.tensor.sym_sizes(),
                      ", but must have at least ", least_rank, " dimensions",
                      call.enable_gqa ? " with enable_gqa=True" : "");
    }
  }
  if (auto problem = is_own ? why_own_arguments_are_invalid(call, q, k, v) : std::nullopt) {
    return problem;
  }
  if (auto problem = why_size_differs("head_dim", -1, k, q)) return problem;
  if (auto problem = why_size_differs("length", -2, v, k)) return problem;
  if (std::isnan(call.dropout_p) || call.dropout_p < 0 || call.dropout_p > 1) {
    return c10::str("dropout_p is ", call.dropout_p, ", but must be from 0 to 1");
  }

  Shape shape = leading_sizes(call.q, call);
  if (auto problem = why_heads_or_batch_conflict(k, q, call, shape)) return problem;
  if (call.mask.defined()) {
    const Named mask{is_own ? "mask" : "attn_mask", call.mask};
    if (auto problem = why_mask_is_invalid(mask, q, call, shape)) return problem;
  }
  return why_heads_or_batch_conflict(v, q, call, shape);
}

Shape leading_sizes(const Call& call) {
  Shape shape;
  for (const at::Tensor* input : {&call.q, &call.k, &call.v}) {
    broadcast_into(shape, leading_sizes(*input, call));
  }
  return shape;
}

Problem why_not_served(const Call& call) {
  if (!call.q.is_cuda()) return device_reason(call.q);
  if (call.any_input([](const at::Tensor& t) { return t.is_nested(); })) return "nested tensor";
  if (call.any_input([](const at::Tensor& t) { return t.layout() != at::kStrided; })) {
    return "sparse tensor";
  }
  return has_finite_scale(call) ? why_kernels_refuse(call) : "scale not finite";
}

Problem why_not_own_op(const Call& call) {
  if (auto reason = why_not_served(call)) return reason;
  if (call.any_input(is_transformed)) return "torch.func transform";
  if (call.any_input(has_tangent)) return "forward-mode gradient";
  return std::nullopt;
}

}  // namespace tilewave::binding
