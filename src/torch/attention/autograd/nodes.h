// The autograd nodes of tilewave::attention and tilewave::_fallback.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// PyTorch's fused kernels have no second derivative. This gives one to the `out` of such a call:
// under create_graph=True, its gradients come from tilewave::_fallback_backward instead.
at::Tensor with_second_derivative(const Call& call, const at::Tensor& out);

}  // namespace tilewave::binding
