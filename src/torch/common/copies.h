// Copies of the tensors that the kernels cannot read where they lie.
#pragma once

#include <ATen/core/Tensor.h>

#include "tilewave/tensor.h"

namespace tilewave::binding {

// Whether the kernels take this view's layout and its head dim as they are.
bool is_usable(const TensorView& view);

// A usable copy of a 4-D tensor, with columns of zeros up to padded_dim(), counted in stats(). A
// batch or head that the tensor is expanded over is copied once, and expanded again.
at::Tensor usable_copy(const at::Tensor& tensor);

}  // namespace tilewave::binding
