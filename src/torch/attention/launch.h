// The core's entry points, for 4-D torch tensors. Each runs on the current stream of the tensors'
// device, copies a tensor only if the kernels cannot address it, and counts the call as served.
// The caller allocates the results, since each operator has layouts of its own to keep.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <tuple>

namespace tilewave::binding {

// The options that scaled_dot_product_attention has no argument for: see tilewave/attention.h.
struct Extras {
  std::optional<std::int64_t> left = std::nullopt;
  std::optional<std::int64_t> right = std::nullopt;
  bool bottom_right = false;
  double softcap = 0;
  std::optional<at::Tensor> sinks = std::nullopt;     // float32.
  std::optional<at::Tensor> q_starts = std::nullopt;  // int32, both or neither.
  std::optional<at::Tensor> kv_starts = std::nullopt;
  bool deterministic = false;  // Even if PyTorch's setting is not.
  bool differentiable_lse = false;

  auto members() const {
    return std::tie(left, right, bottom_right, softcap, sinks, q_starts, kv_starts, deterministic,
                    differentiable_lse);
  }
};

// What both passes take.
struct Operands {
  const at::Tensor& q;
  const at::Tensor& k;
  const at::Tensor& v;
  const std::optional<at::Tensor>& mask;
  double dropout_p = 0;
  bool causal = false;
  std::optional<double> scale;
  Extras extras = {};
};

// Results of the forward, and inputs of the backward. `dropout_state` is only for dropout.
struct Saved {
  at::Tensor out, lse, dropout_state;
};

// The gradients of the forward's results. That of `lse` may be undefined.
struct Upstream {
  at::Tensor out;
  at::Tensor lse = {};
};

// `mask` and `sinks` are undefined unless they are wanted.
struct Gradients {
  at::Tensor q, k, v, mask, sinks;
};

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// The factor on q k^T.
inline double scale_of(const Operands& operands) {
  // With no columns every score is 0, whatever the factor.
  const std::int64_t head_dim =
      std::max<std::int64_t>(operands.q.sym_size(-1).guard_int(__FILE__, __LINE__), 1);
  return operands.scale.value_or(1 / std::sqrt(static_cast<double>(head_dim)));
}

void launch_forward(const Operands& operands, const Saved& results);
void launch_backward(const Operands& operands, const Saved& saved, const Upstream& upstream,
                     const Gradients& results);

// From a boolean mask to its summary (see kept_mask.h), and back. These count nothing.
void launch_summary(const at::Tensor& mask, const at::Tensor& summary);
void launch_expansion(const at::Tensor& summary, const at::Tensor& mask);

}  // namespace tilewave::binding
