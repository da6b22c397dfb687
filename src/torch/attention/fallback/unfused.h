// Attention by its definition, on PyTorch's differentiable operators and in float32 at least. It
// takes memory for all the scores.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// For a valid call whose mask alone says which keys a query sees. With dropout, `kept` says
// which weights remain.
Saved unfused_attention(const Call& call, const at::Tensor& kept);

// A key or value with each head repeated for the query heads that share it.
at::Tensor repeat_groups(const at::Tensor& grouped, const c10::SymInt& heads);

// What a call returns as `lse` if that is not wanted.
at::Tensor no_lse(const at::Tensor& q);

// `out`, dense and with its heads and tokens in the order of q's. Models count on that.
at::Tensor in_order_of(const at::Tensor& q, const at::Tensor& out);

}  // namespace tilewave::binding
