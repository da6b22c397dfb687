// How results and copies are laid out. Real and fake tensors go through the same functions.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"
#include "tilewave/tensor.h"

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

// The uninitialised Saved::state of the kernels, if the call has any.
at::Tensor empty_state(const Call& call);

// Whether the kernels take this view's layout and its head dim as they are.
bool is_usable(const TensorView& view);

// A usable copy of a 4-D tensor, with columns of zeros up to padded_dim(), counted in stats(). A
// batch or head that the tensor is expanded over is copied once, and expanded again.
at::Tensor usable_copy(const at::Tensor& tensor);

// Uninitialised gradients. `mask` and `sinks` are undefined unless they are wanted.
Inputs empty_gradients(const Call& call, bool mask_needs_grad);

// With an empty tensor for each that is undefined, as the operators return them.
Inputs with_placeholders(Inputs grads);

}  // namespace tilewave::binding
