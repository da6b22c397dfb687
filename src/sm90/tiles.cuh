// Tiles in shared memory and in registers, and the moves between them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cuda/ptx>
#include <type_traits>

#include "sm90/threads.cuh"
#include "sm90/tile_layout.h"

namespace tilewave::sm90 {

// It takes whole panels, even if the last one is not full.
template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(sizeof(T) == 2 && kRows % 8 == 0 && kColumns % 16 == 0);
  T elements[kRows * ceil_div(kColumns, kPanelColumns) * kPanelColumns];

  __device__ __forceinline__ std::uint32_t address(int row, int column) const {
    return shared_address(elements) + tile_offset_bytes(kRows, row, column);
  }
};

// A thread's share of a 64-row fp32 tile, placed as fragment_row() and fragment_column() say.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  __device__ __forceinline__ float& operator[](int index) { return values[index]; }
  __device__ __forceinline__ float operator[](int index) const { return values[index]; }
};

// The same rounded to 16 bits, two neighbours to a register. Register r belongs to 8x8 block r, and
// blocks go down before they go across. This is also the form of wgmma's left operand.
template <class T, int kColumns>
struct PackedTile {
  static constexpr int kSize = kColumns / 4;
  std::uint32_t pairs[kSize];
};

template <class T>
__device__ __forceinline__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ __forceinline__ float2 unpack_pair(std::uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half22float2(
        __half2_raw{static_cast<unsigned short>(pair), static_cast<unsigned short>(pair >> 16)});
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

template <class T, int kColumns>
__device__ __forceinline__ PackedTile<T, kColumns> pack(const Accumulator<kColumns>& tile) {
  PackedTile<T, kColumns> packed;
#pragma unroll
  for (int r = 0; r < packed.kSize; ++r)
    packed.pairs[r] = pack_pair<T>(tile[2 * r], tile[2 * r + 1]);
  return packed;
}

// Adds columns of zeros. As plain constants, ptxas would set them between two wgmma, and serialise.
template <int kWider, class T, int kColumns>
__device__ __forceinline__ PackedTile<T, kWider> widen(const PackedTile<T, kColumns>& tile) {
  PackedTile<T, kWider> wider;
#pragma unroll
  for (int r = 0; r < wider.kSize; ++r)
    wider.pairs[r] = r < tile.kSize ? tile.pairs[r] : pack_pair<T>(0, 0);
  return wider;
}

// Multiplies a thread's upper and lower row by a factor each. No later sum is fused with this, so
// it rounds alike in every kernel.
template <int kColumns>
__device__ __forceinline__ void scale_rows(Accumulator<kColumns>& tile, float upper, float lower) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i)
    tile[i] = __fmul_rn(tile[i], fragment_half(i) == 0 ? upper : lower);
}

// 2^x, to 2 ulp, in one instruction.
__device__ __forceinline__ float fast_exp2(float x) {
  float power = 0;
  asm volatile("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// To 2^-11 of its value, in one instruction.
__device__ __forceinline__ float fast_tanh(float x) {
  float result = 0;
  asm volatile("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Transposes an 8x8 block of 16-bit values, of which each lane holds a pair.
__device__ __forceinline__ std::uint32_t transpose_block(std::uint32_t pair) {
  std::uint32_t transposed = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
  return transposed;
}

// Transposes each of a warp's 16x16 squares where it is.
template <class T, int kColumns>
__device__ __forceinline__ void transpose_squares(PackedTile<T, kColumns>& tile) {
  const PackedTile<T, kColumns> before = tile;
#pragma unroll
  for (int r = 0; r < tile.kSize; ++r) {
    tile.pairs[r] = transpose_block(before.pairs[(r / 4 * 4) + (r % 2 * 2) + (r / 2 % 2)]);
  }
}

// Reads a warp's 16 rows, from `first_row` on.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ PackedTile<T, kColumns> read_rows(
    const SharedTile<T, kRows, kColumns>& tile, int first_row) {
  PackedTile<T, kColumns> rows;
  const int lane = lane_index();
#pragma unroll
  for (int r = 0; r < rows.kSize; r += 4) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(rows.pairs[r]), "=r"(rows.pairs[r + 1]), "=r"(rows.pairs[r + 2]),
                   "=r"(rows.pairs[r + 3])
                 : "r"(tile.address(first_row + (lane % 16), (4 * r) + (lane / 16 * 8)))
                 : "memory");
  }
  return rows;
}

// One thread's sum of the products along a row. Neighbouring rows are in different banks.
template <class T, int kRows, int kColumns>
__device__ __forceinline__ float dot_of_row(const SharedTile<T, kRows, kColumns>& left,
                                            const SharedTile<T, kRows, kColumns>& right, int row) {
  float even = 0;
  float odd = 0;
  const auto add = [&](std::uint32_t left_pair, std::uint32_t right_pair) {
    const float2 a = unpack_pair<T>(left_pair);
    const float2 b = unpack_pair<T>(right_pair);
    even = fmaf(a.x, b.x, even);
    odd = fmaf(a.y, b.y, odd);
  };
#pragma unroll 2
  for (int column = 0; column < kColumns; column += 8) {
    const int piece = tile_offset_bytes(kRows, row, column) / 16;
    const uint4 a = reinterpret_cast<const uint4*>(left.elements)[piece];
    const uint4 b = reinterpret_cast<const uint4*>(right.elements)[piece];
    add(a.x, b.x);
    add(a.y, b.y);
    add(a.z, b.z);
    add(a.w, b.w);
  }
  return even + odd;
}

// Writes a warp's 16 rows of one panel, with their corner at (`first_row`, `first_column`).
template <class T, int kRows, int kColumns>
__device__ __forceinline__ void write_rows(SharedTile<T, kRows, kColumns>& tile, int first_row,
                                           int first_column,
                                           const PackedTile<T, kPanelColumns>& rows) {
  const int lane = lane_index();
  const std::uint32_t first = tile.address(lane % 16, lane / 16 * 8) + (first_row * kPanelRowBytes);
#pragma unroll
  for (int r = 0; r < rows.kSize; r += 4) {
    // Within a panel the swizzle is an XOR, so one address register serves every column.
    const std::uint32_t address = (first ^ (8 * r)) + tile_offset_bytes(kRows, 0, first_column);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(rows.pairs[r]), "r"(rows.pairs[r + 1]), "r"(rows.pairs[r + 2]),
                 "r"(rows.pairs[r + 3])
                 : "memory");
  }
}

// Writes a warp's 16 rows as 16 columns, with their corner at (`first_row`, `first_column`).
template <class T, int kRows, int kColumns, int kLength>
__device__ __forceinline__ void write_columns(SharedTile<T, kRows, kColumns>& tile, int first_row,
                                              int first_column,
                                              const PackedTile<T, kLength>& rows) {
  const int lane = lane_index();
  const std::uint32_t first = tile.address(first_row + (lane % 8), first_column + (lane & 8));
#pragma unroll
  for (int r = 0; r < rows.kSize; r += 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(
                     first + (4 * r * kPanelRowBytes)),
                 "r"(rows.pairs[r]), "r"(rows.pairs[r + 1])
                 : "memory");
  }
}

// Each thread that wrote shared memory for wgmma or TMA to read calls this before the barrier.
__device__ __forceinline__ void publish_shared_writes() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

// A consumer's release of a stage can overtake its own read_rows(), unless a finished wgmma has
// used the rows. The producer then calls this between its claim and TMA's next load of that stage.
__device__ __forceinline__ void wait_for_shared_reads() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

}  // namespace tilewave::sm90
