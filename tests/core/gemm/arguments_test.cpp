// A product's checks. They read no element, so the views point at a few bytes of host memory.
#include "gemm/arguments.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string_view>
#include <vector>

#include "support/refusal.h"
#include "tilewave/gemm.h"

namespace tilewave {
namespace {

constexpr std::int64_t kLargest = std::int64_t{1} << 30;

alignas(16) std::array<std::uint32_t, 16> memory;

void* shifted(int bytes) { return reinterpret_cast<std::byte*>(memory.data()) + bytes; }

MatrixView strided(std::int64_t rows, std::int64_t columns, std::int64_t row_stride,
                   std::int64_t column_stride) {
  return {memory.data(), DType::kBFloat16, rows, columns, row_stride, column_stride};
}
MatrixView by_rows(std::int64_t rows, std::int64_t columns) {
  return strided(rows, columns, (columns + 7) / 8 * 8, 1);
}
MatrixView by_columns(std::int64_t rows, std::int64_t columns) {
  return strided(rows, columns, 1, (rows + 7) / 8 * 8);
}
Product sized(std::int64_t m, std::int64_t n, std::int64_t k) {
  return {by_rows(m, k), by_rows(k, n), by_rows(m, n)};
}

TEST(GemmAddressing, NeedsOneUnitStrideAndOneOf16Bytes) {
  for (int row_stride = -8; row_stride <= 24; ++row_stride) {
    for (int column_stride = -8; column_stride <= 24; ++column_stride) {
      const MatrixView view = strided(5, 3, row_stride, column_stride);
      const bool rows_fit = column_stride == 1 && row_stride > 0 && row_stride % 8 == 0;
      const bool columns_fit = row_stride == 1 && column_stride > 0 && column_stride % 8 == 0;
      ASSERT_EQ(is_addressable(view), rows_fit || columns_fit)
          << row_stride << " " << column_stride;
      ASSERT_EQ(is_stored_by_rows(view), rows_fit) << row_stride << " " << column_stride;
    }
  }
}

TEST(GemmAddressing, NeedsAnAlignedAddressAndAStrideThatTmaCanHold) {
  MatrixView view = by_rows(5, 8);
  for (int bytes = 0; bytes <= 32; bytes += 2) {
    view.data = shifted(bytes);
    EXPECT_EQ(is_addressable(view), bytes % 16 == 0) << bytes;
  }
  EXPECT_TRUE(is_addressable(strided(2, 8, (std::int64_t{1} << 39) - 8, 1)));
  EXPECT_FALSE(is_addressable(strided(2, 8, std::int64_t{1} << 39, 1)));
}

TEST(GemmAddressing, IgnoresTheStrideOfASingleLine) {
  EXPECT_TRUE(is_addressable(strided(1, 5, 3, 1)));
  EXPECT_TRUE(is_addressable(strided(5, 1, 1, 0)));
  EXPECT_TRUE(is_addressable(strided(5, 1, 8, 3)));
  EXPECT_TRUE(is_addressable(strided(1, 1, -7, 0)));
  EXPECT_FALSE(is_addressable(strided(1, 5, 8, 2)));
}

class GemmArguments : public testing::Test {
 protected:
  void check() const { check_gemm(product_, {.runs = runs_, .signals = signals_}); }

  testing::AssertionResult is_refused(std::initializer_list<std::string_view> words) const {
    const testing::AssertionResult is_named = test::is_refused([&] { check(); }, {"gemm: "});
    return is_named ? test::is_refused([&] { check(); }, words) : is_named;
  }

  Product product_ = sized(300, 40, 21);
  std::vector<RowRun> runs_;
  BandSignals signals_;
};

TEST_F(GemmArguments, AcceptsRaggedSizesInEveryLayoutAndDtype) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    for (const auto left : {by_rows, by_columns}) {
      for (const auto right : {by_rows, by_columns}) {
        for (const int size : {1, 301}) {
          product_ = {left(size, size), right(size, 8), by_rows(size, 8), shifted(16)};
          product_.a.dtype = product_.b.dtype = product_.out.dtype = dtype;
          EXPECT_NO_THROW(check());
        }
      }
    }
  }
}

TEST_F(GemmArguments, DtypesAre16BitsAndAlike) {
  product_.out.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused({"out is float16", "must be float32, or bfloat16"}));
  product_.b.dtype = DType::kFloat16;
  EXPECT_TRUE(is_refused({"b is float16", "must be bfloat16"}));
  product_.a.dtype = product_.b.dtype = DType::kFloat32;
  EXPECT_TRUE(is_refused({"a is float32", "float16 or bfloat16"}));
}

TEST_F(GemmArguments, SizesAreInRange) {
  for (const std::int64_t size : {std::int64_t{-8}, std::int64_t{0}, kLargest + 8}) {
    for (const Product& product : {sized(size, 8, 8), sized(8, size, 8), sized(8, 8, size)}) {
      product_ = product;
      EXPECT_TRUE(is_refused({"from 1"})) << size;
    }
  }
  for (const Product& product : {sized(kLargest, 8, kLargest), sized(8, kLargest / 8, 8)}) {
    product_ = product;
    EXPECT_NO_THROW(check());
  }
  product_ = sized(kLargest, kLargest, 8);
  EXPECT_TRUE(is_refused({"1073741824 x 1073741824", "tiles"}));
}

TEST_F(GemmArguments, SizesMatch) {
  product_.out = by_rows(299, 40);
  EXPECT_TRUE(is_refused({"a has 300 rows and out 299"}));
  product_.out = by_rows(300, 48);
  EXPECT_TRUE(is_refused({"b has 40 columns and out 48"}));
  product_.b = by_rows(22, 48);
  EXPECT_TRUE(is_refused({"b has 22 rows", "21"}));
}

TEST_F(GemmArguments, RowsOfOutMayStartAnywhereUnlessItIsAddedToOrInBands) {
  product_ = sized(300, 45, 21);
  product_.out.row_stride = 45;
  EXPECT_NO_THROW(check());
  product_.adds = true;
  EXPECT_TRUE(is_refused({"stride of 45", "added to"}));
  product_.out.row_stride = 48;
  EXPECT_NO_THROW(check());
  runs_ = {{.rows = 300}};
  EXPECT_TRUE(is_refused({"in bands", "add to it"}));
  product_.adds = false;
  EXPECT_TRUE(is_refused({"45 columns", "in bands"}));
}

TEST_F(GemmArguments, AFloat32OutIsInAlignedPairs) {
  product_.out.dtype = DType::kFloat32;
  product_.out.data = shifted(8);
  EXPECT_NO_THROW(check());
  product_.out.row_stride = 41;
  EXPECT_TRUE(is_refused({"float32", "stride of 41", "8 bytes"}));
  product_.out.row_stride = 42;
  runs_ = {{.rows = 300}};
  EXPECT_TRUE(is_refused({"in bands", "float32"}));
}

TEST_F(GemmArguments, MemoryIsAddressable) {
  product_.bias = shifted(8);
  EXPECT_TRUE(is_refused({"bias", "16 bytes"}));
  product_.out.data = nullptr;
  EXPECT_TRUE(is_refused({"out has no data"}));
  product_.b.data = shifted(2);
  EXPECT_TRUE(is_refused({"b has strides 40 and 1", "16 bytes"}));
  product_.a.row_stride = 21;
  EXPECT_TRUE(is_refused({"a has strides 21 and 1", "16 bytes"}));
}

TEST_F(GemmArguments, OutIsStoredByRowsThatDoNotOverlap) {
  product_.out = by_columns(300, 40);
  EXPECT_TRUE(is_refused({"out has strides 1 and 304", "by rows"}));
  product_.out = strided(300, 40, 32, 1);
  EXPECT_TRUE(is_refused({"out has strides 32 and 1", "overlap"}));
  product_.out.row_stride = 48;
  EXPECT_NO_THROW(check());
}

TEST_F(GemmArguments, OperandsAloneMayHaveNoRows) {
  product_ = sized(0, 40, 21);
  product_.a.data = product_.out.data = nullptr;
  EXPECT_NO_THROW(check_banded_operands(product_));
}

TEST_F(GemmArguments, RunsLieWithinBothMatrices) {
  product_.out = by_rows(500, 40);
  runs_ = {{.a_row = 200, .out_row = 400, .rows = 100}};
  EXPECT_NO_THROW(check());
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  for (const RowRun& run : std::vector<RowRun>{{201, 0, 100},
                                               {0, 401, 100},
                                               {-1, 0, 1},
                                               {0, -1, 1},
                                               {0, 0, 0},
                                               {kHuge, 0, 1},
                                               {1, 1, kHuge}}) {
    runs_ = {run};
    EXPECT_TRUE(is_refused({"of 300", "of 500", "within both"}));
  }
  runs_ = {{0, 0, 300}, {0, 200, 300}};
  EXPECT_TRUE(is_refused({"600 rows", "only 500"}));
}

TEST_F(GemmArguments, RunsOfATransposedOperandStartAtMultiplesOf8) {
  runs_ = {{.a_row = 12, .rows = 5}};
  EXPECT_NO_THROW(check());
  product_.a = by_columns(300, 21);
  EXPECT_TRUE(is_refused({"multiple of 8", "row 12"}));
  runs_ = {{.a_row = 16, .out_row = 3, .rows = 5}};
  EXPECT_NO_THROW(check());
}

TEST_F(GemmArguments, BandsCountUpFromZero) {
  for (const auto& bands : std::vector<std::vector<int>>{{-1}, {1}, {0, 2}, {0, 1, 0}}) {
    runs_.clear();
    for (const int band : bands) runs_.push_back({0, std::ssize(runs_), 1, band});
    EXPECT_TRUE(is_refused({"count up from 0"})) << testing::PrintToString(bands);
  }
}

TEST_F(GemmArguments, RunsAndBandsAreLimited) {
  for (int run = 0; run < kMaxRowRuns; ++run) {
    runs_.push_back({run, run, 1, run * kMaxBands / kMaxRowRuns});
  }
  EXPECT_NO_THROW(check());
  ++runs_.back().band;
  EXPECT_TRUE(is_refused({"band 16", "at most 15"}));
  runs_.assign(kMaxRowRuns + 1, {.rows = 1});
  EXPECT_TRUE(is_refused({"129 runs", "at most 128"}));
}

TEST_F(GemmArguments, SignalsNeedBandsAndMemory) {
  signals_ = {.bands = 2, .flags = memory.data(), .counters = &memory[2]};
  EXPECT_TRUE(is_refused({"2 bands", "there are 1"}));
  runs_ = {{0, 0, 100, 0}, {100, 100, 200, 1}};
  EXPECT_NO_THROW(check());
  signals_ = {.bands = 1, .flags = memory.data()};
  EXPECT_TRUE(is_refused({"missing"}));
  signals_ = {.bands = 1, .counters = memory.data()};
  EXPECT_TRUE(is_refused({"missing"}));
  signals_ = {.bands = -1};
  EXPECT_TRUE(is_refused({"-1 bands"}));
}

}  // namespace
}  // namespace tilewave
