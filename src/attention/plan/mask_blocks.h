// The summary of a dense mask: a class for each block of 64 queries x 64 keys.
#pragma once

#include <cstdint>

#include "runtime/integers.h"

namespace tilewave::attention {

inline constexpr int kBlockSide = 64;

// A finite entry that people write for "hidden" (see hides() in mask/summary.cu) counts as minus
// infinity if its row also has an anchor, which is an entry of at least this. In a row with no
// anchor it is a number like any other.
inline constexpr float kAnchorEntry = -1024;

enum class Block : std::uint8_t {
  kHidden,      // No query sees any key.
  kKept,        // The scores stay as they are.
  kBits,        // Each score stays or is hidden. The summary has a bit for each.
  kValues,      // The mask's own entries have to be added.
  kLowest = 7,  // As kValues, and all of them are the lowest finite number of their dtype.
};

// The classes of a tile of up to 2 x 2 blocks.
struct TileBlocks {
  std::uint32_t bits;  // 0 if all are hidden.

  static constexpr std::uint32_t kAllKept = 0x55;
  static constexpr std::uint32_t kHiddenButVisited = 0x100;
  static constexpr std::uint32_t kInSharedMemory = 0x400;  // The producer has loaded its entries.

  // Gives kValues for kLowest.
  TILEWAVE_HOST_DEVICE constexpr Block at(int query_block, int key_block) const {
    return static_cast<Block>((bits >> ((4 * query_block) + (2 * key_block))) & 3);
  }
  TILEWAVE_HOST_DEVICE constexpr bool is_lowest(int query_block, int key_block) const {
    return (bits & (0x200U << ((4 * query_block) + (2 * key_block)))) != 0;
  }
  TILEWAVE_HOST_DEVICE constexpr bool has_values() const {
    return (bits & (bits >> 1) & kAllKept) != 0;
  }
  // Whether any of those have to be read.
  TILEWAVE_HOST_DEVICE constexpr bool has_unknown_values() const {
    return (bits & (bits >> 1) & ~(bits >> 9) & kAllKept) != 0;
  }
  TILEWAVE_HOST_DEVICE constexpr bool is_in_shared_memory() const {
    return (bits & kInSharedMemory) != 0;
  }
  TILEWAVE_HOST_DEVICE constexpr void set(int query_block, int key_block, Block block) {
    const auto code = static_cast<std::uint32_t>(block);
    bits |= ((code & 3) | ((code & 4) << 7)) << ((4 * query_block) + (2 * key_block));
  }
};

// A mask's own sizes: 1 in each dimension that it is broadcast along.
struct MaskShape {
  int batch;
  int heads;
  int queries;
  int keys;
  bool additive;

  TILEWAVE_HOST_DEVICE constexpr int query_blocks() const { return ceil_div(queries, kBlockSide); }
  TILEWAVE_HOST_DEVICE constexpr int key_blocks() const { return ceil_div(keys, kBlockSide); }

  TILEWAVE_HOST_DEVICE constexpr std::int64_t block_rows() const {
    return std::int64_t{batch} * heads * query_blocks();
  }
  TILEWAVE_HOST_DEVICE constexpr std::int64_t blocks() const { return block_rows() * key_blocks(); }
};

// Where the block of a score lies in the summary.
struct BlockIndex {
  int batch_step;
  int head_step;
  int query_step;
  int key_step;

  static constexpr BlockIndex of(const MaskShape& mask) {
    const int head = mask.query_blocks() * mask.key_blocks();
    return {.batch_step = mask.batch > 1 ? mask.heads * head : 0,
            .head_step = mask.heads > 1 ? head : 0,
            .query_step = mask.queries > 1 ? mask.key_blocks() : 0,
            .key_step = mask.keys > 1 ? 1 : 0};
  }

  TILEWAVE_HOST_DEVICE constexpr int operator()(int batch, int head, unsigned query,
                                                unsigned key) const {
    return (batch * batch_step) + (head * head_step) +
           (static_cast<int>(query / kBlockSide) * query_step) +
           (static_cast<int>(key / kBlockSide) * key_step);
  }
};

}  // namespace tilewave::attention
