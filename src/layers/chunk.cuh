// Chunks of a row in registers: as they are stored, and as floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "layers/rows.h"

namespace tilewave::layers {

using Half = __half;
using BFloat16 = __nv_bfloat16;

// In place of an element type: the row's dtype decides, at run time.
struct AnyFloat;

template <int kCount>
struct Floats {
  float values[kCount];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

// The floats function(0), function(1) and so on.
template <int kCount, class Function>
__device__ Floats<kCount> floats_of(const Function& function) {
  Floats<kCount> result;
#pragma unroll
  for (int index = 0; index < kCount; ++index) result[index] = function(index);
  return result;
}

template <class T, int kCount>
struct alignas(smaller(kChunkBytes, sizeof(T) * kCount)) Chunk {
  // Pairs keep two 16-bit elements in one register.
  using Word = std::conditional_t<sizeof(T) == 2 && kCount == 1, std::uint16_t, std::uint32_t>;
  static constexpr int kWords = sizeof(T) * kCount / sizeof(Word);

  Word words[kWords];

  __device__ static Chunk load(Row row, int column) { return *address(row, column); }
  __device__ void store(Row row, int column) const { *address(row, column) = *this; }

  __device__ static Chunk round(const Floats<kCount>& floats, DType /*dtype*/) {
    Chunk chunk;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      if constexpr (std::is_same_v<T, float>) {
        chunk.words[word] = __float_as_uint(floats[word]);
      } else {
        chunk.words[word] = pack(floats[2 * word], floats[smaller(2 * word + 1, kCount - 1)]);
      }
    }
    return chunk;
  }

  __device__ Floats<kCount> widen() const {
    return floats_of<kCount>([this](int index) {
      if constexpr (std::is_same_v<T, float>) {
        return __uint_as_float(words[index]);
      } else {
        const std::uint32_t pair = words[index / 2];
        if constexpr (std::is_same_v<T, BFloat16>) {
          return __uint_as_float(index % 2 == 0 ? pair << 16 : pair & 0xffff0000);
        } else {
          return __half2float(__ushort_as_half(index % 2 == 0 ? pair & 0xffff : pair >> 16));
        }
      }
    });
  }

 private:
  __device__ static Chunk* address(Row row, int column) {
    return reinterpret_cast<Chunk*>(reinterpret_cast<T*>(row.data) + column);
  }

  __device__ static Word pack(float low, float high) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
      return static_cast<Word>(pair.x | std::uint32_t{pair.y} << 16);
    } else {
      const __half2_raw pair = __floats2half2_rn(low, high);
      return static_cast<Word>(pair.x | std::uint32_t{pair.y} << 16);
    }
  }
};

template <int kCount>
struct Chunk<AnyFloat, kCount> {
  Floats<kCount> floats;

  __device__ static Chunk load(Row row, int column) {
    if (row.dtype == DType::kBFloat16) return {Chunk<BFloat16, kCount>::load(row, column).widen()};
    if (row.dtype == DType::kFloat16) return {Chunk<Half, kCount>::load(row, column).widen()};
    return {Chunk<float, kCount>::load(row, column).widen()};
  }

  __device__ void store(Row row, int column) const {
    if (row.dtype == DType::kBFloat16) {
      Chunk<BFloat16, kCount>::round(floats, row.dtype).store(row, column);
    } else if (row.dtype == DType::kFloat16) {
      Chunk<Half, kCount>::round(floats, row.dtype).store(row, column);
    } else {
      Chunk<float, kCount>::round(floats, row.dtype).store(row, column);
    }
  }

  __device__ static Chunk round(const Floats<kCount>& floats, DType dtype) {
    if (dtype == DType::kBFloat16) return {Chunk<BFloat16, kCount>::round(floats, dtype).widen()};
    if (dtype == DType::kFloat16) return {Chunk<Half, kCount>::round(floats, dtype).widen()};
    return {floats};
  }

  __device__ Floats<kCount> widen() const { return floats; }
};

// For weights and tables, which the caches hold and whose dtype is not worth a kernel of its own.
template <int kCount>
__device__ Floats<kCount> load_floats(Row row, int column) {
  return Chunk<AnyFloat, kCount>::load(row, column).floats;
}

template <class T, int kCount>
__device__ void store_floats(const Floats<kCount>& floats, Row row, int column) {
  Chunk<T, kCount>::round(floats, row.dtype).store(row, column);
}

// Has the L2 cache fetch a chunk. Single elements are not worth it.
template <class T>
__device__ void prefetch(Row row, int column) {
  if constexpr (!std::is_same_v<T, AnyFloat>) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(reinterpret_cast<T*>(row.data) + column));
  }
}

// The element types that a kernel is built for. A chunk of the wider one fills an access.
template <class InElement, class OutElement, int kElements>
struct Types {
  using In = InElement;
  using Out = OutElement;
  static constexpr int kCount = kElements;
  using InChunk = Chunk<In, kCount>;
  using OutChunk = Chunk<Out, kCount>;
};

// Calls `use` with the fastest Types for these dtypes whose chunks `fit(count)`. Mixed types are
// what float32 weights under autocast give. Other calls move one element at a time.
template <bool kNarrows = false, class Fit, class Use>
auto with_types(DType in, DType out, const Fit& fit, const Use& use) {
  using enum DType;
  const auto are = [&](DType first, DType second) { return in == first && out == second; };
  if (are(kBFloat16, kBFloat16) && fit(8)) return use(Types<BFloat16, BFloat16, 8>{});
  if (are(kFloat16, kFloat16) && fit(8)) return use(Types<Half, Half, 8>{});
  if (are(kFloat32, kFloat32) && fit(4)) return use(Types<float, float, 4>{});
  if (are(kBFloat16, kFloat32) && fit(4)) return use(Types<BFloat16, float, 4>{});
  if (are(kFloat16, kFloat32) && fit(4)) return use(Types<Half, float, 4>{});
  if constexpr (kNarrows) {
    if (are(kFloat32, kBFloat16) && fit(4)) return use(Types<float, BFloat16, 4>{});
    if (are(kFloat32, kFloat16) && fit(4)) return use(Types<float, Half, 4>{});
  }
  return use(Types<AnyFloat, AnyFloat, 1>{});
}

}  // namespace tilewave::layers
