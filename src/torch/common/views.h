// From torch's dtypes, head dims and tensors to the core's.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstdint>
#include <optional>

#include "attention/call.h"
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

// Checks only what a view cannot express; the core checks the rest.
inline TensorView view_of(const char* name, const at::Tensor& tensor) {
  const std::optional<DType> dtype = core_dtype(tensor);
  if (!dtype || tensor.dim() != 4) {
    C10_THROW_ERROR(ValueError,
                    c10::str("attention: ", name, " is ", dtype_name(tensor), tensor.sizes(),
                             ", but must be 4-D, and float16, bfloat16, float32 or (a mask) bool"));
  }
  // The core writes only to results, which are new and share no storage.
  TensorView view{.data = const_cast<void*>(tensor.const_data_ptr()), .dtype = *dtype};
  std::ranges::copy(tensor.sizes(), view.sizes.begin());
  std::ranges::copy(tensor.strides(), view.strides.begin());
  return view;
}

// The head dim that the kernels run at. Columns of zeros change neither scores nor results.
constexpr std::int64_t padded_dim(std::int64_t dim) {
  constexpr std::int64_t kMultiple = 8;
  return std::max(kMultiple, (dim + kMultiple - 1) / kMultiple * kMultiple);
}

// Packed tokens [tokens, heads, dim] as a batch of one, [1, heads, tokens, dim].
inline at::Tensor as_batch(const at::Tensor& packed) { return packed.unsqueeze(0).transpose(1, 2); }

// A view with one element along each of the first `dims` dimensions that `tensor` is expanded over.
inline at::Tensor unexpanded(at::Tensor tensor, std::int64_t dims) {
  for (std::int64_t dim = 0; dim < dims; ++dim) {
    if (tensor.sym_stride(dim) == 0 && tensor.sym_size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
  }
  return tensor;
}

}  // namespace tilewave::binding
