#include "tilewave/tensor.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "support/random.h"

namespace tilewave {
namespace {

alignas(16) std::array<std::byte, 64> memory;

TensorView with_strides(const std::array<std::int64_t, 4>& strides,
                        DType dtype = DType::kBFloat16) {
  return {.data = memory.data(), .dtype = dtype, .sizes = {2, 3, 5, 64}, .strides = strides};
}

// Visits every row: it must be dense, on the 16-byte grid, and not before the view's start.
bool has_aligned_dense_rows(const TensorView& view, int offset_bytes, int element_bytes) {
  const auto [batch, heads, tokens, columns] = view.sizes;
  for (std::int64_t row = 0; row < batch * heads * tokens; ++row) {
    const std::int64_t token = row % tokens;
    const std::int64_t start = (row / tokens / heads * view.strides[0]) +
                               (row / tokens % heads * view.strides[1]) + (token * view.strides[2]);
    if (start < 0 || (offset_bytes + (start * element_bytes)) % 16 != 0) return false;
    if (columns > 1 && view.strides[3] != 1) return false;
    if (token > 0 && view.strides[2] == 0) return false;
  }
  return true;
}

TEST(IsAddressable, AgreesWithAVisitToEveryRow) {
  test::Random random(5);
  int accepted = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    const int offset_bytes = random.one_of({0, 0, 0, 16, 32, 4, 8});
    TensorView view{.data = &memory.at(offset_bytes),
                    .dtype = random.one_of({DType::kFloat16, DType::kBFloat16, DType::kFloat32}),
                    .sizes = {1, 1, 1, random.one_of({1, 64})},
                    .strides = {0, 0, 0, random.one_of({1, 1, 1, 1, 0, 2})}};
    for (int dim = 0; dim < 3; ++dim) {
      view.sizes.at(dim) = random.between(1, 3);
      view.strides.at(dim) = random.one_of({0, 8, 64, 72, 4096, 1 << 30, 1, 66, 68, -64});
    }
    const int element_bytes = view.dtype == DType::kFloat32 ? 4 : 2;
    ASSERT_EQ(is_addressable(view), has_aligned_dense_rows(view, offset_bytes, element_bytes))
        << testing::PrintToString(view.sizes) << testing::PrintToString(view.strides) << " at "
        << offset_bytes << ", elements of " << element_bytes;
    accepted += is_addressable(view) ? 1 : 0;
  }
  EXPECT_GT(accepted, 2000);
  EXPECT_LT(accepted, 18000);
}

TEST(IsAddressable, EmptyViewsPassWhereverTheyLie) {
  for (int dim = 0; dim < 4; ++dim) {
    TensorView view = with_strides({-1, 3, 0, 7});
    view.data = &memory[1];
    view.sizes.at(dim) = 0;
    EXPECT_TRUE(is_addressable(view)) << dim;
  }
}

TEST(IsAddressable, StridesEndBelowTheTensorMapsLimit) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 39;  // 2^40 bytes.
  EXPECT_TRUE(is_addressable(with_strides({kLimit - 8, 320, 64, 1})));
  EXPECT_FALSE(is_addressable(with_strides({kLimit, 320, 64, 1})));
  EXPECT_TRUE(is_addressable(with_strides({(kLimit / 2) - 4, 320, 64, 1}, DType::kFloat32)));
  EXPECT_FALSE(is_addressable(with_strides({kLimit / 2, 320, 64, 1}, DType::kFloat32)));
}

}  // namespace
}  // namespace tilewave
