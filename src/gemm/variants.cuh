// From a call's dtype, tile width and layouts to the kernel that is compiled for them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>

#include "gemm/tuning.h"

namespace tilewave::gemm_kernel {

// Calls `function<flag>()`.
template <class Function>
void with_constant(bool flag, Function function) {
  flag ? function.template operator()<true>() : function.template operator()<false>();
}

// Calls `function<T, columns>()`, where `columns` is one of `kWidths`.
template <const auto& kWidths, std::size_t kAt = 0, class Function>
void with_tile(DType dtype, int columns, Function function) {
  if constexpr (kAt < kWidths.size()) {
    if (columns != kWidths[kAt]) return with_tile<kWidths, kAt + 1>(dtype, columns, function);
    dtype == DType::kFloat16 ? function.template operator()<__half, kWidths[kAt]>()
                             : function.template operator()<__nv_bfloat16, kWidths[kAt]>();
  }
}

}  // namespace tilewave::gemm_kernel
