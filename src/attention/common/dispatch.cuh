// From a call's run-time dtype and tuning to the kernel that was compiled for them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <utility>

#include "tilewave/tensor.h"

namespace tilewave::attention {

// Calls `function.operator()<T>()`.
template <class Function>
void with_element_type(DType dtype, Function function) {
  if (dtype == DType::kFloat16) {
    function.template operator()<__half>();
  } else {
    function.template operator()<__nv_bfloat16>();
  }
}

template <class Function>
void with_any_float_type(DType dtype, Function function) {
  if (dtype == DType::kFloat32) {
    function.template operator()<float>();
  } else {
    with_element_type(dtype, function);
  }
}

// Calls `function.operator()<T, index>()`, for a table of `kCount` tunings.
template <std::size_t kCount, class Function>
void with_kernel(DType dtype, int index, Function function) {
  with_element_type(dtype, [&]<class T>() {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      ((index == kIndex ? function.template operator()<T, kIndex>() : void()), ...);
    }(std::make_integer_sequence<int, kCount>{});
  });
}

}  // namespace tilewave::attention
