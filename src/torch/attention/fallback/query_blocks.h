// Any call of tilewave.attention(), a block of queries at a time. Each block is a call of its own,
// with the keys that it can see, and with a mask for its window and its sequences.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "attention/call.h"

namespace tilewave::binding {

// Each takes a valid call that has both `q_starts` and `kv_starts`, or neither. With dropout,
// `dropout` is an int64 seed, or a boolean tensor that says which of all the weights remain.

// On differentiable operators, and unfused. Autograd keeps memory for all the scores.
Saved differentiable_attention(const Call& call, const at::Tensor& dropout);

// The kernels of tilewave::_fallback and its backward, which computes each block again. They use a
// fused kernel where they can, and never wait for the device.
Saved forward_in_blocks(const Call& call, const at::Tensor& dropout);
Inputs backward_in_blocks(const Call& call, const at::Tensor& dropout, const Upstream& upstream,
                          bool mask_needs_grad);

// The results of consecutive queries as one.
Saved joined(const std::vector<Saved>& parts, const at::Tensor& q);

}  // namespace tilewave::binding
