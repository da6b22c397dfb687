// The classes and the slots of a mask that keeps sequences apart, against each of its entries.
#include "attention/plan/sequence_blocks.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <vector>

#include "support/random.h"

namespace tilewave::attention {
namespace {

Block class_by_entries(const std::vector<std::int64_t>& ids, int query_block, int key_block) {
  const auto end = [&](int block) {
    return smaller((block + 1) * kBlockSide, static_cast<int>(ids.size()));
  };
  bool sees = false, hides = false;
  for (int query = query_block * kBlockSide; query < end(query_block); ++query) {
    for (int key = key_block * kBlockSide; key < end(key_block); ++key) {
      (ids[query] == ids[key] ? sees : hides) = true;
    }
  }
  if (!sees) return Block::kHidden;
  return hides ? Block::kBits : Block::kKept;
}

TEST(SequenceBlocks, EachPartlyVisibleBlockHasASlotOfItsOwn) {
  test::Random random(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::int64_t> ids;
    const int length = random.length(1000), longest = random.one_of({20, 130, 600});
    for (int id = 0; std::ssize(ids) < length; ++id)
      ids.insert(ids.end(), random.length(longest), id);
    ids.resize(length);

    const SequenceBlocks blocks{ids.data(), length};
    const int side = ceil_div(length, kBlockSide);
    std::set<int> slots;
    for (int index = 0; index < side * side; ++index) {
      const auto [block, slot] = blocks.at(index / side, index % side);
      ASSERT_EQ(block, class_by_entries(ids, index / side, index % side)) << trial;
      if (block != Block::kBits) continue;
      ASSERT_TRUE(slot >= 0 && slot < side * SequenceBlocks::kSlotsPerRow) << trial;
      ASSERT_TRUE(slots.insert(slot).second) << trial;
    }
  }
}

}  // namespace
}  // namespace tilewave::attention
