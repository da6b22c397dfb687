// How results are laid out. Real and fake tensors go through the same functions.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/launch.h"

namespace tilewave::binding {

// An uninitialised dense tensor with the sizes of the 4-D `like`, but `columns` for the last. Its
// last stride is 1, and its other dimensions are in the order of `like`'s strides. A broadcast
// dimension keeps its place.
at::Tensor empty_in_order_of(const at::Tensor& like, const c10::SymInt& columns);

inline at::Tensor empty_in_order_of(const at::Tensor& like) {
  return empty_in_order_of(like, like.sym_size(-1));
}

// An uninitialised contiguous float tensor, [batch, heads, q_len].
at::Tensor empty_lse(const at::Tensor& q);

// An uninitialised tensor for dropout's seed and offset, on the device of `q`.
at::Tensor empty_dropout_state(const at::Tensor& q);

// Uninitialised gradients. `mask` and `sinks` are undefined unless they are wanted.
Gradients empty_gradients(const Operands& operands, bool mask_needs_grad);

// With an empty tensor for each that is undefined, as the operators return them.
Gradients with_placeholders(Gradients grads);

}  // namespace tilewave::binding
