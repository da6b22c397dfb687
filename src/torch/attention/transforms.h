// Calls under the transforms of torch.func.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "attention/call.h"

namespace tilewave::binding {

inline bool is_under_a_transform() {
  return c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
}

// By PyTorch's name for it, such as "Vmap" or "Jvp".
bool is_under(std::string_view transform);

// Whether the innermost transform is a vmap over a tensor of this call.
bool is_mapped(const Call& call);

// Runs such a call, if it is valid, as one call of `attend`, whose batch includes vmap's. PyTorch's
// own rule cannot see that a backward pass will follow, and has its kernels leave out the lse.
at::Tensor attend_mapped(const Call& call, at::Tensor (*attend)(const Call&));

}  // namespace tilewave::binding
