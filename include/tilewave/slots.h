// The sizes of the summaries of block_mask.h, for code that allocates them and has no CUDA headers.
#pragma once

#include <array>
#include <cstdint>

#include "tilewave/tensor.h"

namespace tilewave {

// A summary with `slots` needs this many words for each block, and this many more for each slot.
inline constexpr std::int64_t kSparseWordsPerBlock = 2;
inline constexpr std::int64_t kWordsPerSlot = 256;

// What summarise_sequences() needs for each row of blocks.
inline constexpr std::int64_t kSlotsPerRowOfSequences = 5;

// The scores of one slot. Queries and keys past the end repeat the last. An unused slot is all 0.
struct SlotScores {
  std::array<std::int32_t, MaskSummary::kBlockSide> queries, keys;
  std::int32_t batch, head;
  std::int32_t block;  // The library's own.
};

}  // namespace tilewave
