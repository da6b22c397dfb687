// From the ranks and broadcasting of PyTorch's function to the 4-D tensors of the kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// Whether the query, key and value of a valid call have the kernels' shapes as they are.
bool has_kernel_shapes(const Call& call);

// The mask of such a call, if it has one, as a 4-D tensor on the query's device.
at::Tensor kernel_mask(const Call& call);

// Runs a valid call as one with the kernels' shapes. Its tensors are views wherever strides allow,
// and autograd sums their gradients over what was broadcast.
at::Tensor fold_and_attend(const Call& call, at::Tensor (*attend)(const Call&));

// Runs a call that the kernels take on tilewave::attention.
at::Tensor serve(const Call& call);

}  // namespace tilewave::binding
