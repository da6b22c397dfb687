// The refusals of block_mask.h. Its kernels are tested in test_flex.py and
// test_transformers_ids.py.
#include "tilewave/block_mask.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <stdexcept>

namespace tilewave::test {
namespace {

struct Arguments {
  std::uint32_t word = 0;
  std::int32_t entry = 0;
  SlotScores scores{};
  BlockMask mask{.sizes = {1, 1, 65, 3}, .partial = {{1, 1, 1, 1}, &entry, &entry}};
  MaskSummary summary{.data = &word, .blocks = {1, 1, 2, 1}, .slots = 2};
};

TEST(BlockMask, SlotsAreAssignedOnlyWithinAFittingSummary) {
  const auto expect_refusal = [](auto spoil, std::int64_t count = 2) {
    Arguments given;
    spoil(given);
    EXPECT_THROW(assign_slots(given.mask, given.summary, &given.scores, count, nullptr),
                 std::invalid_argument);
  };
  expect_refusal([](Arguments& /*given*/) {}, 3);
  expect_refusal([](Arguments& given) { given.summary.slots.reset(); });
  expect_refusal([](Arguments& given) { given.summary.blocks[2] = 1; });
  expect_refusal([](Arguments& given) { given.mask.block_keys = 0; });
  expect_refusal([](Arguments& given) { given.mask.partial.counts = nullptr; });
  expect_refusal([](Arguments& given) { given.mask.full.sizes = {0, 1, 1, 1}; });
}

TEST(BlockMask, OnlyWholeBooleanBlocksOfItsOwnSlotsAreSummarised) {
  Arguments given;
  const auto expect_refusal = [&](DType dtype, std::int64_t keys, std::int64_t first) {
    const TensorView visible{.data = &given.word, .dtype = dtype, .sizes = {2, 1, 64, keys}};
    EXPECT_THROW(summarise_slots(visible, first, &given.scores, given.summary, nullptr),
                 std::invalid_argument);
  };
  expect_refusal(DType::kFloat32, 64, 0);
  expect_refusal(DType::kBool, 63, 0);
  expect_refusal(DType::kBool, 64, 1);
}

TEST(BlockMask, SequencesNeedTheirIdsAndEnoughSlots) {
  Arguments given;
  const std::int64_t id = 0;
  const auto expect_refusal = [&](const std::int64_t* ids, std::int64_t length, int slots) {
    const MaskSummary summary{.data = &given.word, .blocks = {1, 1, 2, 2}, .slots = slots};
    EXPECT_THROW(summarise_sequences(ids, 1, length, summary, nullptr), std::invalid_argument);
  };
  expect_refusal(&id, 65, 9);
  expect_refusal(&id, 64, 10);
  expect_refusal(&id, -1, 10);
  expect_refusal(nullptr, 65, 10);
}

}  // namespace
}  // namespace tilewave::test
