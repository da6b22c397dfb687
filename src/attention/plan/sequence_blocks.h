// The blocks of a mask that keeps a row's sequences apart. Such a mask is symmetric.
#pragma once

#include <cstdint>

#include "attention/plan/mask_blocks.h"
#include "runtime/integers.h"

namespace tilewave::attention {

struct SequenceBlocks {
  static constexpr int kSlotsPerRow = 5;

  const std::int64_t* ids;  // Each token's sequence. They never fall.
  int length;

  struct Entry {
    Block block;
    int slot;  // For kBits. It is under kSlotsPerRow times the rows of blocks.
  };

  // Tokens past the end repeat the last.
  TILEWAVE_HOST_DEVICE constexpr std::int64_t id(int token) const {
    return ids[smaller(token, length - 1)];
  }

  // Off the diagonal, a block is partly visible only if its one shared sequence starts in its
  // earlier 64 tokens, or ends in its later ones. Given either group of tokens, only one block can
  // be where that happens in the other, so no two blocks get the same slot.
  TILEWAVE_HOST_DEVICE constexpr Entry at(int query_block, int key_block) const {
    const int earlier = smaller(query_block, key_block), later = larger(query_block, key_block);
    const auto first = [&](int group) { return id(group * kBlockSide); };
    const auto last = [&](int group) { return id(((group + 1) * kBlockSide) - 1); };
    if (first(earlier) == last(later)) return {Block::kKept, 0};
    if (earlier == later) return {Block::kBits, kSlotsPerRow * later};
    if (last(earlier) != first(later)) return {Block::kHidden, 0};
    const int side = query_block < key_block ? 1 : 3;
    const bool starts_in_earlier = first(earlier) != last(earlier);
    return {Block::kBits, starts_in_earlier ? (kSlotsPerRow * later) + side
                                            : (kSlotsPerRow * earlier) + side + 1};
  }
};

}  // namespace tilewave::attention
