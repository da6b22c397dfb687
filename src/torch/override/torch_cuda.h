// What the binding asks of PyTorch's CUDA library, which a build without the kernels does not link.
#pragma once

#include <ATen/core/Tensor.h>

#include "attention/call.h"

namespace tilewave::binding {

// An uninitialised CUDA tensor. PyTorch's operator would fill it with NaN in deterministic mode,
// only for us to write it all again.
at::Tensor empty_unfilled(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                          const at::TensorOptions& options);

// For a call on CUDA: whether none of PyTorch's fused backends that are allowed takes it.
bool fused_backends_refuse(const Call& call);

// For a call on CUDA that PyTorch accepts.
bool chooses_math_backend(const Call& call);

}  // namespace tilewave::binding
