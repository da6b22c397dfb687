// What the checks of views ask about memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "tilewave/tensor.h"

namespace tilewave {

inline bool is_aligned(const void* address, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

// An empty view is never read, so its address and strides may be anything.
inline bool is_empty(const TensorView& view) {
  return std::ranges::find(view.sizes, 0) != view.sizes.end();
}

}  // namespace tilewave
