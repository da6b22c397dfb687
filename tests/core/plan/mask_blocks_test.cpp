// Where a mask's summary keeps its blocks, and how a tile holds their classes.
#include "attention/plan/mask_blocks.h"

#include <gtest/gtest.h>

#include <array>
#include <map>

#include "support/random.h"

namespace tilewave::attention {
namespace {

using Corner = std::array<int, 4>;

// Numbers a mask's own blocks in the order that mask/summary.cu writes them.
std::map<Corner, int> numbered_blocks(const MaskShape& mask) {
  std::map<Corner, int> numbers;
  int next = 0;
  for (int batch = 0; batch < mask.batch; ++batch) {
    for (int head = 0; head < mask.heads; ++head) {
      for (int query = 0; query < mask.queries; query += kBlockSide) {
        for (int key = 0; key < mask.keys; key += kBlockSide) {
          numbers[{batch, head, query, key}] = next++;
        }
      }
    }
  }
  return numbers;
}

TEST(BlockIndex, FindsTheBlockOfAScoreUnderEveryBroadcast) {
  test::Random random(8);
  for (int trial = 0; trial < 800; ++trial) {
    const std::array scores{random.between(1, 4), random.between(1, 4), random.length(300),
                            random.length(300)};
    std::array own = scores;
    for (int dim = 0; dim < 4; ++dim) {
      if ((trial >> dim) % 2 == 1) own[dim] = 1;
    }
    SCOPED_TRACE(testing::PrintToString(own) + " for " + testing::PrintToString(scores));
    const MaskShape mask{.batch = own[0], .heads = own[1], .queries = own[2], .keys = own[3]};
    const std::map<Corner, int> numbers = numbered_blocks(mask);
    ASSERT_EQ(mask.blocks(), std::ssize(numbers));

    const BlockIndex index = BlockIndex::of(mask);
    for (int sample = 0; sample < 100; ++sample) {
      Corner score{};
      Corner corner{};
      for (int dim = 0; dim < 4; ++dim) {
        score[dim] = random.between(0, scores[dim] - 1);
        corner[dim] = own[dim] == 1 ? 0 : score[dim] - (dim < 2 ? 0 : score[dim] % kBlockSide);
      }
      ASSERT_EQ(index(score[0], score[1], score[2], score[3]), numbers.at(corner))
          << testing::PrintToString(score);
    }
  }
}

TEST(BlockIndex, LargestMaskEndsAtItsLastBlock) {
  const MaskShape mask{.batch = 2, .heads = 2, .queries = 1 << 20, .keys = 1 << 20};
  ASSERT_EQ(mask.blocks(), 1 << 30);
  EXPECT_EQ(BlockIndex::of(mask)(1, 1, mask.queries - 1, mask.keys - 1), (1 << 30) - 1);
}

TEST(TileBlocks, HoldsEveryCombinationOfClasses) {
  constexpr std::array kClasses{Block::kHidden, Block::kKept, Block::kBits, Block::kValues};
  for (int combination = 0; combination < 256; ++combination) {
    SCOPED_TRACE(combination);
    const auto class_of = [&](int block) { return kClasses[(combination >> (2 * block)) % 4]; };
    TileBlocks tile{};
    bool all_kept = true;
    for (int block = 0; block < 4; ++block) {
      tile.set(block % 2, block / 2, class_of(block));
      all_kept &= class_of(block) == Block::kKept;
    }
    for (int block = 0; block < 4; ++block)
      ASSERT_EQ(tile.at(block % 2, block / 2), class_of(block));
    ASSERT_EQ(tile.bits == 0, combination == 0);
    ASSERT_EQ(tile.bits == TileBlocks::kAllKept, all_kept);
  }
}

TEST(TileBlocks, ABlockOfTheLowestNumberHasValues) {
  for (int lowest = 0; lowest < 4; ++lowest) {
    TileBlocks tile{};
    tile.set(lowest % 2, lowest / 2, Block::kLowest);
    EXPECT_TRUE(tile.has_values());
    EXPECT_LT(tile.bits, 1U << 16);  // The backward pass keeps its own flags above.
    for (int block = 0; block < 4; ++block) {
      EXPECT_EQ(tile.is_lowest(block % 2, block / 2), block == lowest);
      EXPECT_EQ(tile.at(block % 2, block / 2), block == lowest ? Block::kValues : Block::kHidden);
    }
  }
}

TEST(TileBlocks, HiddenButVisitedIsHiddenAndNotZero) {
  const TileBlocks tile{TileBlocks::kHiddenButVisited};
  EXPECT_NE(tile.bits, 0U);
  for (int block = 0; block < 4; ++block) EXPECT_EQ(tile.at(block % 2, block / 2), Block::kHidden);
}

}  // namespace
}  // namespace tilewave::attention
