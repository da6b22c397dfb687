// From torch's dtypes and tensors to the core's.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "common/tensors.h"
#include "tilewave/tensor.h"

namespace tilewave::binding {

inline std::optional<DType> core_dtype(const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    case at::kBool:
      return DType::kBool;
    default:
      return std::nullopt;
  }
}

// A tensor of any rank as the core's four dimensions, where it lies. A lower rank gets leading
// sizes of 1, and of a higher one the leading dimensions are merged. This checks only what a view
// cannot express, and the core checks the rest.
inline TensorView view_of(const char* operation, const char* name, const at::Tensor& tensor) {
  const std::optional<DType> dtype = core_dtype(tensor);
  TORCH_CHECK_VALUE(dtype.has_value(), operation, ": ", name, " is ", dtype_name(tensor),
                    ", but must be float16, bfloat16, float32 or bool");
  // The core writes only to results, which are new and share no storage.
  TensorView view{.data = const_cast<void*>(tensor.const_data_ptr()),
                  .dtype = dtype.value_or(DType::kBool),
                  .sizes = {1, 1, 1, 1}};
  const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
  for (std::int64_t dim = std::ssize(sizes) - 1, own = 3; dim >= 0; --dim, --own) {
    if (own >= 0 || view.sizes[0] == 1) {
      view.sizes[std::max<std::int64_t>(own, 0)] = sizes[dim];
      view.strides[std::max<std::int64_t>(own, 0)] = strides[dim];
      continue;
    }
    const bool merges = sizes[dim] == 1 || strides[dim] == view.sizes[0] * view.strides[0];
    TORCH_CHECK_VALUE(merges || tensor.numel() == 0, operation, ": ", name, " has sizes ", sizes,
                      " and strides ", strides,
                      ", but all before its last three dimensions must merge into one");
    view.sizes[0] *= sizes[dim];
  }
  return view;
}

}  // namespace tilewave::binding
