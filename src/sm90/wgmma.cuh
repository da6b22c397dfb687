// Asynchronous matrix products of a warpgroup: a 64-row accumulator += left * right.
//
// multiply() and multiply_add() each start one product. Until wait_for_products() has seen it end,
// its accumulator and register operand must not be touched, nor its shared tiles released.
#pragma once

#include <cstdint>
#include <type_traits>

#include "sm90/tiles.cuh"

namespace tilewave::sm90 {

// A part of a shared tile, as one side of a product with `kDepth` terms in each sum.
template <class T, Sum kSum, int kTileRows, int kDepth>
struct Operand {
  std::uint32_t descriptor;

  // The same, cut down to `kCount` terms from `first`, a multiple of 64, on.
  template <int kCount>
  __device__ __forceinline__ Operand<T, kSum, kTileRows, kCount> terms(int first) const {
    return {descriptor + descriptor_advance(kSum, kTileRows, first / 16)};
  }

  __device__ __forceinline__ std::uint64_t at_step(int step) const {
    const std::uint32_t low = descriptor + descriptor_advance(kSum, kTileRows, step);
    std::uint64_t whole = 0;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low), "n"(kDescriptorHigh));
    return whole;
  }
};

// In a cluster, the upper bits of a shared address name the block, and a descriptor has no room for
// them.
template <bool kInCluster, class Tile>
__device__ __forceinline__ std::uint32_t address_in_own_block(const Tile& tile) {
  return kInCluster ? tile.address(0, 0) & 0x3FFFF : tile.address(0, 0);
}

// The tile's rows from `first_row`, a multiple of 8, on. The product sums along each.
template <bool kInCluster = false, class T, int kRows, int kColumns>
__device__ __forceinline__ Operand<T, Sum::kOverColumns, kRows, kColumns> rows_of(
    const SharedTile<T, kRows, kColumns>& tile, int first_row = 0) {
  return {descriptor_low(Sum::kOverColumns, kRows, address_in_own_block<kInCluster>(tile)) +
          (first_row * (kPanelRowBytes >> 4))};
}

// The tile's columns from `first_column`, a multiple of 32, on. The product sums down each.
template <bool kInCluster = false, class T, int kRows, int kColumns>
__device__ __forceinline__ Operand<T, Sum::kOverRows, kRows, kRows> columns_of(
    const SharedTile<T, kRows, kColumns>& tile, int first_column = 0) {
  return {descriptor_low(Sum::kOverRows, kRows, address_in_own_block<kInCluster>(tile)) +
          ((first_column & -kPanelColumns) * (kRows * static_cast<int>(sizeof(T)) >> 4)) +
          ((first_column & (kPanelColumns - 1)) >> 3)};
}

namespace detail {

// One instruction: 16 terms. PTX wants every accumulator register spelled out.
template <int kColumns>
struct Instruction;

// clang-format off
#define TILEWAVE_TEN(t) ",%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9"
#define TILEWAVE_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define TILEWAVE_NAMES_20 TILEWAVE_NAMES_16 ",%16,%17,%18,%19"
#define TILEWAVE_NAMES_24 TILEWAVE_NAMES_20 ",%20,%21,%22,%23"
#define TILEWAVE_NAMES_32 TILEWAVE_NAMES_20 TILEWAVE_TEN(2) ",%30,%31"
#define TILEWAVE_NAMES_40 TILEWAVE_NAMES_20 TILEWAVE_TEN(2) TILEWAVE_TEN(3)
#define TILEWAVE_NAMES_48 TILEWAVE_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TILEWAVE_NAMES_60 TILEWAVE_NAMES_40 TILEWAVE_TEN(4) TILEWAVE_TEN(5)
#define TILEWAVE_NAMES_64 TILEWAVE_NAMES_60 ",%60,%61,%62,%63"
#define TILEWAVE_NAMES_80 TILEWAVE_NAMES_60 TILEWAVE_TEN(6) TILEWAVE_TEN(7)
#define TILEWAVE_NAMES_96 TILEWAVE_NAMES_80 TILEWAVE_TEN(8) ",%90,%91,%92,%93,%94,%95"
#define TILEWAVE_NAMES_112 TILEWAVE_NAMES_80 TILEWAVE_TEN(8) TILEWAVE_TEN(9) TILEWAVE_TEN(10) ",%110,%111"
#define TILEWAVE_NAMES_128 TILEWAVE_NAMES_80 TILEWAVE_TEN(8) TILEWAVE_TEN(9) TILEWAVE_TEN(10) TILEWAVE_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"

#define TILEWAVE_BIND_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define TILEWAVE_BIND_8(i) TILEWAVE_BIND_4(i), TILEWAVE_BIND_4((i) + 4)
#define TILEWAVE_BIND_16(i) TILEWAVE_BIND_8(i), TILEWAVE_BIND_8((i) + 8)
#define TILEWAVE_BIND_20(i) TILEWAVE_BIND_16(i), TILEWAVE_BIND_4((i) + 16)
#define TILEWAVE_BIND_24(i) TILEWAVE_BIND_16(i), TILEWAVE_BIND_8((i) + 16)
#define TILEWAVE_BIND_32(i) TILEWAVE_BIND_16(i), TILEWAVE_BIND_16((i) + 16)
#define TILEWAVE_BIND_40(i) TILEWAVE_BIND_32(i), TILEWAVE_BIND_8((i) + 32)
#define TILEWAVE_BIND_48(i) TILEWAVE_BIND_32(i), TILEWAVE_BIND_16((i) + 32)
#define TILEWAVE_BIND_64(i) TILEWAVE_BIND_32(i), TILEWAVE_BIND_32((i) + 32)
#define TILEWAVE_BIND_80(i) TILEWAVE_BIND_64(i), TILEWAVE_BIND_16((i) + 64)
#define TILEWAVE_BIND_96(i) TILEWAVE_BIND_64(i), TILEWAVE_BIND_32((i) + 64)
#define TILEWAVE_BIND_112(i) TILEWAVE_BIND_64(i), TILEWAVE_BIND_48((i) + 64)
#define TILEWAVE_BIND_128(i) TILEWAVE_BIND_64(i), TILEWAVE_BIND_64((i) + 64)

#define TILEWAVE_ISSUE_AS(type, width, size, tail, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {"   \
               TILEWAVE_NAMES_##size "}, " tail ";" : TILEWAVE_BIND_##size(0) : __VA_ARGS__)
#define TILEWAVE_ISSUE(...)                                                 \
  if constexpr (std::is_same_v<T, __half>) TILEWAVE_ISSUE_AS("f16", __VA_ARGS__); \
  else TILEWAVE_ISSUE_AS("bf16", __VA_ARGS__)

// `size` is the number of accumulator registers, and n1 to n6 are the numbers that follow it.
#define TILEWAVE_WIDTH(width, size, n1, n2, n3, n4, n5, n6)                                      \
  template <>                                                                                    \
  struct Instruction<width> {                                                                    \
    template <class T, int kAdd, int kTransposeA, int kTransposeB>                               \
    static __device__ __forceinline__ void from_shared(Accumulator<width>& d, std::uint64_t a,   \
                                                       std::uint64_t b) {                        \
      TILEWAVE_ISSUE(width, size, "%" #size ", %" #n1 ", %" #n2 ", 1, 1, %" #n3 ", %" #n4,       \
                     "l"(a), "l"(b), "n"(kAdd), "n"(kTransposeA), "n"(kTransposeB));             \
    }                                                                                            \
    template <class T, int kAdd, int kTransposeB>                                                \
    static __device__ __forceinline__ void from_registers(Accumulator<width>& d,                 \
                                                          const std::uint32_t* a,                \
                                                          std::uint64_t b) {                     \
      TILEWAVE_ISSUE(width, size,                                                                \
                     "{%" #size ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", %" #n5 ", 1, 1, %" #n6, \
                     "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(kAdd),              \
                     "n"(kTransposeB));                                                          \
    }                                                                                            \
  }

TILEWAVE_WIDTH(32, 16, 17, 18, 19, 20, 21, 22);
TILEWAVE_WIDTH(40, 20, 21, 22, 23, 24, 25, 26);
TILEWAVE_WIDTH(48, 24, 25, 26, 27, 28, 29, 30);
TILEWAVE_WIDTH(64, 32, 33, 34, 35, 36, 37, 38);
TILEWAVE_WIDTH(80, 40, 41, 42, 43, 44, 45, 46);
TILEWAVE_WIDTH(96, 48, 49, 50, 51, 52, 53, 54);
TILEWAVE_WIDTH(128, 64, 65, 66, 67, 68, 69, 70);
TILEWAVE_WIDTH(160, 80, 81, 82, 83, 84, 85, 86);
TILEWAVE_WIDTH(192, 96, 97, 98, 99, 100, 101, 102);
TILEWAVE_WIDTH(224, 112, 113, 114, 115, 116, 117, 118);
TILEWAVE_WIDTH(256, 128, 129, 130, 131, 132, 133, 134);
// clang-format on

#undef TILEWAVE_WIDTH
#undef TILEWAVE_ISSUE
#undef TILEWAVE_ISSUE_AS
#undef TILEWAVE_BIND_128
#undef TILEWAVE_BIND_112
#undef TILEWAVE_BIND_96
#undef TILEWAVE_BIND_80
#undef TILEWAVE_BIND_64
#undef TILEWAVE_BIND_48
#undef TILEWAVE_BIND_40
#undef TILEWAVE_BIND_32
#undef TILEWAVE_BIND_24
#undef TILEWAVE_BIND_20
#undef TILEWAVE_BIND_16
#undef TILEWAVE_BIND_8
#undef TILEWAVE_BIND_4
#undef TILEWAVE_NAMES_128
#undef TILEWAVE_NAMES_112
#undef TILEWAVE_NAMES_96
#undef TILEWAVE_NAMES_80
#undef TILEWAVE_NAMES_64
#undef TILEWAVE_NAMES_60
#undef TILEWAVE_NAMES_48
#undef TILEWAVE_NAMES_40
#undef TILEWAVE_NAMES_32
#undef TILEWAVE_NAMES_24
#undef TILEWAVE_NAMES_20
#undef TILEWAVE_NAMES_16
#undef TILEWAVE_TEN

template <int kAdd, int kColumns, class T, Sum kLeft, int kLeftRows, Sum kRight, int kRightRows,
          int kDepth>
__device__ __forceinline__ void issue(Accumulator<kColumns>& result, int step,
                                      Operand<T, kLeft, kLeftRows, kDepth> left,
                                      Operand<T, kRight, kRightRows, kDepth> right) {
  Instruction<kColumns>::template from_shared<T, kAdd, kLeft == Sum::kOverRows,
                                              kRight == Sum::kOverRows>(result, left.at_step(step),
                                                                        right.at_step(step));
}

template <int kAdd, int kColumns, class T, Sum kRight, int kRightRows, int kDepth>
__device__ __forceinline__ void issue(Accumulator<kColumns>& result, int step,
                                      const PackedTile<T, kDepth>& left,
                                      Operand<T, kRight, kRightRows, kDepth> right) {
  Instruction<kColumns>::template from_registers<T, kAdd, kRight == Sum::kOverRows>(
      result, left.pairs + (4 * step), right.at_step(step));
}

// Keeps the compiler from moving any use of these registers across this point.
template <int kColumns>
__device__ __forceinline__ void pin(Accumulator<kColumns>& tile) {
#pragma unroll
  for (int i = 0; i < tile.kSize; ++i) asm volatile("" : "+f"(tile[i]));
}
template <class T, int kColumns>
__device__ __forceinline__ void pin(PackedTile<T, kColumns>& tile) {
#pragma unroll
  for (int r = 0; r < tile.kSize; ++r) asm volatile("" : "+r"(tile.pairs[r]));
}
template <class T, Sum kSum, int kTileRows, int kDepth>
__device__ __forceinline__ void pin(Operand<T, kSum, kTileRows, kDepth> /*in shared memory*/) {}

template <int kAdd, int kColumns, class Left, class T, Sum kSum, int kTileRows, int kDepth>
__device__ __forceinline__ void issue_all(Accumulator<kColumns>& result, const Left& left,
                                          Operand<T, kSum, kTileRows, kDepth> right) {
  issue<kAdd>(result, 0, left, right);
#pragma unroll
  for (int step = 1; step < kDepth / 16; ++step) issue<1>(result, step, left, right);
}

__device__ __forceinline__ void open_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void close_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kAdd, int kColumns, class Left, class Right>
__device__ __forceinline__ void start_product(Accumulator<kColumns>& result, Left& left,
                                              Right right) {
  pin(left);
  if constexpr (kAdd != 0) pin(result);
  open_group();
  issue_all<kAdd>(result, left, right);
  close_group();
}

}  // namespace detail

// `left` is a PackedTile or an Operand; `right` is an Operand.
template <int kColumns, class Left, class Right>
__device__ __forceinline__ void multiply(Accumulator<kColumns>& result, Left&& left, Right right) {
  detail::start_product<0>(result, left, right);
}
template <int kColumns, class Left, class Right>
__device__ __forceinline__ void multiply_add(Accumulator<kColumns>& result, Left&& left,
                                             Right right) {
  detail::start_product<1>(result, left, right);
}

// result = a * b + c * d + e * f, summed in that order. It counts as one product.
template <int kColumns, class Left, class Right>
__device__ __forceinline__ void multiply_three(Accumulator<kColumns>& result, Left&& a, Right b,
                                               Left&& c, Right d, Left&& e, Right f) {
  detail::pin(a);
  detail::pin(c);
  detail::pin(e);
  detail::open_group();
  detail::issue_all<0>(result, a, b);
  detail::issue_all<1>(result, c, d);
  detail::issue_all<1>(result, e, f);
  detail::close_group();
}

// Waits for all but the newest `kStillRunning` products. Name the results that are then ready.
template <int kStillRunning, class... Results>
__device__ __forceinline__ void wait_for_products(Results&... ready) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
  (detail::pin(ready), ...);
}

}  // namespace tilewave::sm90
