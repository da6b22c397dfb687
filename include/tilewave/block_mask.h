// The summary of a block-sparse mask, made without ever holding the whole mask.
//
// Lists say which blocks of the scores are partly visible and which wholly, as FlexAttention's do.
// All others are hidden. Only 64 x 64 blocks that are partly visible get a slot for their bits:
//
//   1. assign_slots() gives out the slots, and says which scores each one stands for.
//   2. The caller works out which of those are visible.
//   3. summarise_slots() stores that. The summary is then a `mask_summary` for attention.h.
//
// Calls queue their work and throw as those of attention.h do.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstdint>

#include "tilewave/flops.h"
#include "tilewave/slots.h"
#include "tilewave/tensor.h"

namespace tilewave {

// Contiguous arrays in device memory. A batch or heads that are fewer than the mask's repeat.
struct BlockList {
  std::array<std::int64_t, 4> sizes{};    // [batch, heads, rows of blocks, capacity of a row]
  const std::int32_t* counts = nullptr;   // For each row: how many of its entries count.
  const std::int32_t* columns = nullptr;  // Each entry is a block's place along the keys.
};

struct BlockMask {
  std::array<std::int64_t, 4> sizes{};  // [batch, heads, q_len, kv_len]
  std::int64_t block_queries = 128;
  std::int64_t block_keys = 128;
  BlockList partial;
  BlockList
      full;  // May be empty. Unless both sides are multiples of 64, its blocks take slots too.
};

// `scores` has `count` + 1 entries in device memory, of which the last is scratch. `count` is at
// most the summary's slots. If the mask needs more, the kernel ends with a failed assertion.
void assign_slots(const BlockMask& mask, const MaskSummary& summary, SlotScores* scores,
                  std::int64_t count, cudaStream_t stream);

// `visible` is kBool [slots, 1, 64, 64], with any strides, for the slots from `first` on.
void summarise_slots(const TensorView& visible, std::int64_t first, const SlotScores* scores,
                     const MaskSummary& summary, cudaStream_t stream);

// In one step, the summary of a mask that keeps each row's sequences apart, for a caller who does
// not know how many there are. `ids` is contiguous [batch, length] in device memory, never falls
// along a row, and has the same value for the tokens of a sequence. The mask is [batch, 1, length,
// length], and its summary needs kSlotsPerRowOfSequences slots for each row of blocks.
void summarise_sequences(const std::int64_t* ids, std::int64_t batch, std::int64_t length,
                         const MaskSummary& summary, cudaStream_t stream);

// Adds to `*count`, in device memory, the pairs of a query and a key that both `band` and any kind
// of summary let through, in each of the summary's own batches and heads.
void count_pairs(const MaskSummary& summary, std::int64_t q_len, std::int64_t kv_len,
                 const Band& band, std::int64_t* count, cudaStream_t stream);

}  // namespace tilewave
