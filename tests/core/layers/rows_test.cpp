#include "layers/rows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "support/random.h"

namespace tilewave::test {
namespace {

using namespace layers;

TEST(LayerRows, ATilingCoversItsRowWithBlocksThatCanLaunch) {
  std::vector widths = {(1 << 23) - 1, 1 << 23};
  for (int width = 1; width < 40000; ++width) widths.push_back(width);
  for (const int per_lane : {2, 4, 8, 16, 32}) {
    for (const int max_lanes : {128, 256, 512}) {
      for (const int width : widths) {
        const auto [lanes, rows_per_block, tiles] = tiling_of(width, per_lane, max_lanes);
        const int threads = lanes * rows_per_block;
        const bool covers = lanes * per_lane * tiles >= width;
        const bool has_fewest_tiles = max_lanes * per_lane * (tiles - 1) < width;
        const bool can_shuffle = threads % kWarpSize == 0 &&
                                 (lanes % kWarpSize == 0 || std::has_single_bit<unsigned>(lanes));
        const bool can_launch = lanes <= max_lanes && threads > 0 &&
                                threads <= std::max(max_lanes, kBlockThreads) && tiles <= 65535;
        ASSERT_TRUE(covers && has_fewest_tiles && can_shuffle && can_launch)
            << width << " in " << max_lanes << " lanes of " << per_lane;
      }
    }
  }
}

void check_split(int width, int count, int offset, int margin) {
  SCOPED_TRACE(testing::PrintToString(std::array{width, count, offset, margin}));
  const RowSplit split = split_row(width, count, offset, margin);
  std::vector<int> visits(width);
  for (int index = 0; index < split.singles; ++index) ++visits.at(split.single(index));
  for (int at = 0; at < split.chunks * count; ++at) ++visits.at(split.head + at);
  EXPECT_EQ(visits, std::vector(width, 1));
  EXPECT_LE(split.singles, kWarpSize);
  if (split.chunks == 0) return;
  EXPECT_EQ((offset + split.head) % count, 0);
  EXPECT_GE(std::min(split.head, width - split.tail_begin), margin);
}

TEST(LayerRows, ASplitHasEachColumnOnceWithItsChunksAligned) {
  for (const int count : {4, 8}) {
    for (int offset = 0; offset < count; ++offset) {
      for (int width = 1; width < 80; ++width) {
        for (const int margin : {0, count}) check_split(width, count, offset, margin);
      }
    }
  }
}

TEST(LayerRows, AnOrderHasEachRowOnceAndTheSameRowOfEveryView) {
  Random random(1);
  std::vector<char> memory(1 << 16);
  for (int trial = 0; trial < 3000; ++trial) {
    TensorView first{.data = memory.data(), .sizes = {1, 1, 1, 4}, .strides = {0, 0, 0, 1}};
    for (int dim = 0; dim < 3; ++dim) first.sizes[dim] = random.between(1, 4);
    TensorView second = first;
    for (TensorView* view : {&first, &second}) {
      std::array dims = {2, 1, 0};
      if (random.coin()) std::swap(dims[random.between(0, 2)], dims[random.between(0, 2)]);
      std::int64_t stride = 4;
      for (const int dim : dims) {
        stride += random.one_of({0, 0, 0, 3});
        view->strides[dim] = view == &second && random.between(0, 7) == 0 ? 0 : stride;
        stride *= view->sizes[dim];
      }
    }

    using Addresses = std::pair<char*, char*>;
    std::vector<Addresses> expected, found;
    const auto [outer, middle, inner, width] = first.sizes;
    for (std::int64_t row = 0; row < outer * middle * inner; ++row) {
      const std::array index = {row / inner / middle, row / inner % middle, row % inner};
      const auto address = [&](const TensorView& view) {
        const auto& by = view.strides;
        return &memory[2 * ((index[0] * by[0]) + (index[1] * by[1]) + (index[2] * by[2]))];
      };
      expected.emplace_back(address(first), address(second));
    }
    std::ranges::sort(expected);
    const RowOrder order(first, {second});
    found.reserve(order.count);
    for (unsigned row = 0; row < order.count; ++row) {
      found.emplace_back(order.of(first)[order[row]].data, order.of(second)[order[row]].data);
    }
    ASSERT_TRUE(found == expected) << "trial " << trial;
  }
}

TEST(LayerRows, WholeChunksNeedTheWidthTheAddressAndEveryStrideThatIsUsed) {
  alignas(16) std::array<char, 32> memory{};
  const TensorView good{memory.data(), DType::kBFloat16, {1, 2, 2, 16}, {3, 48, 24, 1}};
  EXPECT_TRUE(has_whole_chunks(8, {good, TensorView{}}));
  std::array<TensorView, 3> halves = {good, good, good};
  halves[0].sizes[3] = 12;
  halves[1].data = &memory[8];
  halves[2].strides[1] = 52;
  for (const TensorView& view : halves) {
    EXPECT_FALSE(has_whole_chunks(8, {good, view}));
    EXPECT_TRUE(has_whole_chunks(4, {good, view}));
  }
}

}  // namespace
}  // namespace tilewave::test
