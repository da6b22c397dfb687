// The dtypes, on the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>

#include "tilewave/tensor.h"

namespace tilewave::test {

// Calls `function` with a value of the type that `dtype` stands for.
template <class Function>
auto with_element(DType dtype, const Function& function) {
  if (dtype == DType::kFloat16) return function(__half{});
  if (dtype == DType::kFloat32) return function(float{});
  if (dtype == DType::kBool) return function(static_cast<unsigned char>(0));
  return function(__nv_bfloat16{});
}

inline float rounded(DType dtype, float value) {
  return with_element(dtype, [value]<class T>(T) { return static_cast<float>(T(value)); });
}

// The lowest finite value of a floating-point dtype.
inline float lowest_of(DType dtype) {
  if (dtype == DType::kFloat16) return -65504;
  return dtype == DType::kFloat32 ? -FLT_MAX : -0x1.FEp127F;
}

}  // namespace tilewave::test
