// Small questions about tensors, and views of them, that any operator may need.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tilewave::binding {

using Shape = c10::SymDimVector;
using Tensors = std::vector<at::Tensor>;

// What is wrong with a call, or why the kernels do not take it. Nothing if all is well.
using Problem = std::optional<std::string>;

inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

// The name that Python users know, such as "float32".
inline std::string dtype_name(const at::Tensor& tensor) {
  return std::string(c10::getDtypeNames(tensor.scalar_type()).first);
}

// The reason for handing back a call that is not on CUDA, such as "device cpu".
inline std::string device_reason(const at::Tensor& tensor) {
  return "device " + c10::DeviceTypeName(tensor.device().type(), /*lower_case=*/true);
}

// Whether `tensor` stands for another in a trace. Python keeps other subclasses from our functions.
inline bool is_traced(const at::Tensor& tensor) {
  return tensor.key_set().has(c10::DispatchKey::Python);
}

// Whether vmap or a gradient transform of torch.func has wrapped it.
inline bool is_transformed(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(
      {c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched}));
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

// The kernels take rows whose 16-bit elements fill multiples of 16 bytes.
constexpr std::int64_t padded_dim(std::int64_t dim) {
  constexpr std::int64_t kMultiple = 8;
  return std::max(kMultiple, (dim + kMultiple - 1) / kMultiple * kMultiple);
}

// A view with one element along each of the first `dims` dimensions that `tensor` is expanded over.
inline at::Tensor unexpanded(at::Tensor tensor, std::int64_t dims) {
  for (std::int64_t dim = 0; dim < dims; ++dim) {
    if (tensor.sym_stride(dim) == 0 && tensor.sym_size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

}  // namespace tilewave::binding
