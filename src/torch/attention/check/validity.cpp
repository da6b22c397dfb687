// What makes arguments invalid. These are the rules of PyTorch's function, with its broadcasting
// and its free choice of rank, and so are looser than the rules of the core.
#include <algorithm>
#include <cstddef>
#include <utility>

#include "attention/call.h"
#include "attention/check/argument_rules.h"

namespace tilewave::binding {
namespace {

// Broadcasts `sizes` into `shape`. False, with `shape` unchanged, if they conflict.
bool broadcast_into(Shape& shape, c10::SymIntArrayRef sizes) {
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
  if (call.enable_gqa) sizes.back() = call.query.sym_size(-3);
  return sizes;
}

// Also broadcasts the leading sizes of a key or value into `leading`.
Problem why_heads_or_batch_conflict(const Named& other, const Call& call, Shape& leading) {
  if (call.enable_gqa) {
    if (auto problem = why_heads_form_no_groups(other, {"query", call.query})) return problem;
  }
  if (broadcast_into(leading, leading_sizes(other.tensor, call))) return std::nullopt;
  return c10::str(other.name, " has shape ", other.tensor.sym_sizes(),
                  ", but its batch and heads must equal or broadcast with ",
                  c10::SymIntArrayRef(leading), " (query has shape ", call.query.sym_sizes(), ")",
                  call.enable_gqa ? "" : "; grouped heads need enable_gqa=True");
}

Problem why_invalid_mask(const Named& mask, const Named& query, const Shape& scores) {
  if (auto problem = why_mask_does_not_fit(mask, query, scores)) return problem;
  const bool is_host_scalar = mask.tensor.dim() == 0 && mask.tensor.is_cpu();
  return is_host_scalar ? std::nullopt : why_elsewhere(mask, query);
}

}  // namespace

std::optional<std::string> why_invalid(const Call& call) {
  if (call.any_tensor([](const at::Tensor& t) { return t.is_nested(); })) return std::nullopt;
  const Named query{.name = "query", .tensor = call.query};
  const Named key{.name = "key", .tensor = call.key};
  const Named value{.name = "value", .tensor = call.value};

  const int least_rank = call.enable_gqa ? 3 : 2;
  for (const Named& input : {query, key, value}) {
    if (auto problem = why_unlike(input, query)) return problem;
    if (input.tensor.dim() < least_rank) {
      return c10::str(input.name, " has shape ", input.tensor.sym_sizes(),
                      ", but must have at least ", least_rank, " dimensions",
                      call.enable_gqa ? " with enable_gqa=True" : "");
    }
  }
  if (auto problem = why_size_differs("head_dim", -1, key, query)) return problem;
  if (auto problem = why_size_differs("length", -2, value, key)) return problem;
  if (auto problem = why_dropout_is_invalid(call.dropout_p)) return problem;

  Shape shape = leading_sizes(call.query, call);
  if (auto problem = why_heads_or_batch_conflict(key, call, shape)) return problem;
  if (call.mask() != nullptr) {
    Shape scores = shape;
    scores.append({call.query.sym_size(-2), call.key.sym_size(-2)});
    if (auto problem = why_invalid_mask({"attn_mask", *call.mask()}, query, scores)) return problem;
  }
  return why_heads_or_batch_conflict(value, call, shape);
}

Shape leading_sizes(const Call& call) {
  Shape shape;
  for (const at::Tensor* input : {&call.query, &call.key, &call.value}) {
    broadcast_into(shape, leading_sizes(*input, call));
  }
  return shape;
}

}  // namespace tilewave::binding
