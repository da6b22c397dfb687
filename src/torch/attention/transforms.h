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

// Whether the dispatcher is running an operator for a vmap, with or without mapped arguments.
inline bool is_in_vmap() {
  constexpr c10::DispatchKey kKey = c10::DispatchKey::FuncTorchVmapMode;
  return c10::impl::tls_is_dispatch_key_included(kKey) &&
         !c10::impl::tls_is_dispatch_key_excluded(kKey);
}

// In a vmap: `tensor`, repeated for each sample unless it is mapped already. Dropout needs a mapped
// query, or it would not follow vmap's `randomness`.
at::Tensor as_mapped(const at::Tensor& tensor);

// In a vmap: runs a valid call as one call of `attend`, whose batch includes vmap's. PyTorch's own
// rule cannot see that a backward pass will follow, and has its kernels leave out the lse.
at::Tensor attend_mapped(const Call& call, at::Tensor (*attend)(const Call&));

}  // namespace tilewave::binding
