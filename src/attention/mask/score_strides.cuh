// Addresses in a mask, or in its gradient.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "attention/common/scores.cuh"
#include "runtime/dtype.h"
#include "tilewave/tensor.h"

namespace tilewave::attention {

// A view [batch, heads, q_len, kv_len] that may be broadcast along any of the four.
struct ScoreStrides {
  std::int64_t batch, head, query, key;  // In bytes.

  static ScoreStrides of(const TensorView& view) {
    const auto stride = [&](int dim) {
      return view.sizes.at(dim) > 1 ? view.strides.at(dim) * element_bytes(view.dtype) : 0;
    };
    return {.batch = stride(0), .head = stride(1), .query = stride(2), .key = stride(3)};
  }

  // An index without a sign takes half the instructions.
  template <class Entry>
  static __device__ __forceinline__ Entry* step(Entry* entry, unsigned index, std::int64_t stride) {
    using Byte = std::conditional_t<std::is_const_v<Entry>, const std::byte, std::byte>;
    return reinterpret_cast<Entry*>(reinterpret_cast<Byte*>(entry) + (index * stride));
  }

  template <class Entry>
  __device__ __forceinline__ Entry* at(Entry* first, const Corner& score) const {
    return step(step(step(step(first, score.batch, batch), score.head, head), score.query, query),
                score.key, key);
  }
};

}  // namespace tilewave::attention
