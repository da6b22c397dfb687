// A call of scaled_dot_product_attention, and the questions asked of it. All are answered from
// host metadata, and all accept the symbolic sizes of a graph that is being traced.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace tilewave::binding {

// It borrows its tensors from the operator's arguments.
struct Call {
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const std::optional<at::Tensor>& attn_mask;
  double dropout_p = 0;
  bool is_causal = false;
  std::optional<double> scale;
  bool enable_gqa = false;

  const at::Tensor* mask() const {
    return attn_mask && attn_mask->defined() ? &*attn_mask : nullptr;
  }

  // The same options for other tensors, which it borrows too.
  Call with(const at::Tensor& q, const at::Tensor& k, const at::Tensor& v,
            const std::optional<at::Tensor>& other_mask) const {
    return {q, k, v, other_mask, dropout_p, is_causal, scale, enable_gqa};
  }

  template <typename Predicate>
  bool any_tensor(Predicate holds) const {
    return holds(query) || holds(key) || holds(value) || (mask() != nullptr && holds(*mask()));
  }

  template <typename Function>
  auto pass_to(Function& function) const {
    return function(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa);
  }
};

using Shape = c10::SymDimVector;

// What is wrong with arguments for which attention is not defined, or nothing.
std::optional<std::string> why_invalid(const Call& call);

// For a valid call: the reason that tilewave.stats() reports, or nothing if the kernels take it.
std::optional<std::string> why_not_served(const Call& call);

// The same for an input that needs a derivative which tilewave::attention cannot give.
std::optional<std::string> why_no_derivative(const at::Tensor& input);

// Either of those two.
std::optional<std::string> why_not_own_op(const Call& call);

// For a valid call: the sizes of its result before length and value dim.
Shape leading_sizes(const Call& call);

// Whether `tensor` stands for another in a trace. Python keeps other subclasses from our function.
inline bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

// The name that Python users know, such as "float32".
inline std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

}  // namespace tilewave::binding
