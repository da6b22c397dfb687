// The rules that scaled_dot_product_attention and tilewave.attention share. The two name their
// arguments differently, so each tensor comes with its name.
#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>

#include <cmath>
#include <optional>
#include <string>

#include "attention/call.h"

namespace tilewave::binding {

// What is wrong, or nothing.
using Problem = std::optional<std::string>;

struct Named {
  const char* name;
  const at::Tensor& tensor;
};

inline Problem why_elsewhere(const Named& other, const Named& query) {
  if (other.tensor.device() == query.tensor.device()) return std::nullopt;
  return c10::str(other.name, " is on device ", other.tensor.device(),
                  ", but must be on the device of ", query.name, ", ", query.tensor.device());
}

// In dtype or device.
inline Problem why_unlike(const Named& other, const Named& query) {
  if (other.tensor.scalar_type() == query.tensor.scalar_type()) return why_elsewhere(other, query);
  return c10::str(other.name, " has dtype ", dtype_name(other.tensor),
                  ", but must have the dtype of ", query.name, ", ", dtype_name(query.tensor));
}

// `size` is the name of dimension `dim`, such as "length".
inline Problem why_size_differs(const char* size, int dim, const Named& other, const Named& model) {
  const c10::SymInt found = other.tensor.sym_size(dim);
  const c10::SymInt wanted = model.tensor.sym_size(dim);
  if (found == wanted) return std::nullopt;
  return c10::str(other.name, " has ", size, " ", found, ", but must have the ", size, " of ",
                  model.name, ", ", wanted);
}

inline Problem why_heads_form_no_groups(const Named& other, const Named& query) {
  const c10::SymInt heads = query.tensor.sym_size(-3);
  const c10::SymInt kv_heads = other.tensor.sym_size(-3);
  if (kv_heads == heads || (kv_heads != 0 && heads % kv_heads == 0)) return std::nullopt;
  return c10::str("the heads of ", query.name, " (", heads, ") must be a multiple of the heads of ",
                  other.name, " (", kv_heads, ")");
}

inline Problem why_dropout_is_invalid(double dropout_p) {
  if (!std::isnan(dropout_p) && dropout_p >= 0 && dropout_p <= 1) return std::nullopt;
  return c10::str("dropout_p is ", dropout_p, ", but must be from 0 to 1");
}

// In dtype or shape. The functions' rules for its device differ.
inline Problem why_mask_does_not_fit(const Named& mask, const Named& query, const Shape& scores) {
  const at::ScalarType dtype = mask.tensor.scalar_type();
  if (dtype != at::kBool && dtype != at::kFloat && dtype != query.tensor.scalar_type()) {
    return c10::str(mask.name, " has dtype ", dtype_name(mask.tensor),
                    ", but must be bool, float32 or the dtype of ", query.name, ", ",
                    dtype_name(query.tensor));
  }
  const c10::SymIntArrayRef target(scores);
  if (at::is_expandable_to(mask.tensor.sym_sizes(), target)) return std::nullopt;
  return c10::str(mask.name, " has shape ", mask.tensor.sym_sizes(),
                  ", but must broadcast to the shape of the scores, ", target);
}

}  // namespace tilewave::binding
