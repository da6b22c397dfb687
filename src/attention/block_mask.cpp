// The entry points of tilewave/block_mask.h, with their checks.
#include "tilewave/block_mask.h"

#include <algorithm>

#include "attention/check/arguments.h"
#include "attention/check/refusal.h"
#include "attention/kernels.h"
#include "runtime/addresses.h"
#include "runtime/current_device.h"

namespace tilewave {
namespace {

using namespace attention;

bool are_within(const Sizes& sizes, std::int64_t least) {
  return std::ranges::min(sizes) >= least && std::ranges::max(sizes) <= kLongestSpan;
}

void check_list(const char* name, const BlockList& list) {
  if (list.sizes[2] == 0) return;
  if (!are_within(list.sizes, 1) || list.counts == nullptr || list.columns == nullptr) {
    refuse(name, " has sizes ", text(list.sizes),
           ", but must have no rows, or sizes from 1 to 2^29 and both arrays");
  }
}

// Returns whether the mask has any.
bool check_blocks(const MaskSummary& summary, const Sizes& sizes) {
  const Sizes blocks = MaskSummary::blocks_of(sizes);
  double total = 1;
  for (const std::int64_t along : blocks) total *= static_cast<double>(along);
  if (summary.blocks != blocks || total > kMaxCount) {
    refuse("summary has blocks ", text(summary.blocks), ", but must have ", text(blocks),
           ", and at most 2^30 in all");
  }
  return total > 0;
}

void check_slots(const MaskSummary& summary, std::int64_t first, std::int64_t count) {
  check_memory(summary);
  if (first < 0 || count < 0 || count > summary.slots.value_or(-1) - first) {
    refuse("the call is for ", count, " slots from ", first, " on, but the summary has ",
           summary.slots.value_or(0));
  }
}

void check_scores(const SlotScores* scores) {
  if (scores == nullptr || !is_aligned(scores, alignof(SlotScores))) {
    refuse("scores is ", scores, ", but must be aligned device memory");
  }
}

}  // namespace

void assign_slots(const BlockMask& mask, const MaskSummary& summary, SlotScores* scores,
                  std::int64_t count, cudaStream_t stream) {
  if (!are_within(mask.sizes, 0) || !are_within({mask.block_queries, mask.block_keys, 1, 1}, 1)) {
    refuse("the mask has sizes ", text(mask.sizes), " and blocks of ", mask.block_queries, " x ",
           mask.block_keys, ", but none may be over 2^29, and no block empty");
  }
  const bool has_blocks = check_blocks(summary, mask.sizes);
  check_list("partial", mask.partial);
  check_list("full", mask.full);
  check_slots(summary, 0, count);
  check_scores(scores);
  bind_current_device();
  if (has_blocks) launch_slot_assignment(mask, summary, scores, count, stream);
}

void summarise_slots(const TensorView& visible, std::int64_t first, const SlotScores* scores,
                     const MaskSummary& summary, cudaStream_t stream) {
  const Sizes wanted{visible.sizes[0], 1, kBlockSide, kBlockSide};
  if (visible.dtype != DType::kBool || visible.sizes != wanted ||
      std::ranges::min(visible.strides) < 0) {
    refuse("visible has sizes ", text(visible.sizes), ", but must be bool ", text(wanted),
           ", with no negative stride");
  }
  check_slots(summary, first, visible.sizes[0]);
  check_scores(scores);
  check_elements("visible", visible);
  bind_current_device();
  if (!is_empty(visible)) launch_slot_summary(visible, first, scores, summary, stream);
}

void summarise_sequences(const std::int64_t* ids, std::int64_t batch, std::int64_t length,
                         const MaskSummary& summary, cudaStream_t stream) {
  const Sizes sizes{batch, 1, length, length};
  if (!are_within(sizes, 0)) {
    refuse("ids has ", batch, " rows of ", length, ", but each size must be from 0 to 2^29");
  }
  if (!check_blocks(summary, sizes)) return;
  check_slots(summary, 0, batch * summary.blocks[2] * kSlotsPerRowOfSequences);
  if (ids == nullptr || !is_aligned(ids, sizeof(*ids))) {
    refuse("ids is ", ids, ", but must be aligned device memory");
  }
  bind_current_device();
  launch_sequence_summary(ids, static_cast<int>(batch), static_cast<int>(length), summary, stream);
}

void count_pairs(const MaskSummary& summary, std::int64_t q_len, std::int64_t kv_len,
                 const Band& band, std::int64_t* count, cudaStream_t stream) {
  const Sizes scores{summary.blocks[0], summary.blocks[1], q_len, kv_len};
  if (!are_within(scores, 0)) {
    refuse("the scores have sizes ", text(scores), ", but each must be from 0 to 2^29");
  }
  if (!check_blocks({.blocks = MaskSummary::blocks_of(scores)}, scores)) return;
  const auto size = [&](int dim) { return static_cast<int>(scores.at(dim)); };
  const MaskShape shape =
      checked_mask_shape(summary, {size(0), size(1), 1, size(2), size(3), 0, 0, /*causal=*/false});
  const WindowBounds window{checked_side("left", band.left), checked_side("right", band.right),
                            band.bottom_right};
  check_memory(summary);
  if (count == nullptr || !is_aligned(count, sizeof(*count))) {
    refuse("count is ", count, ", but must be aligned device memory");
  }
  bind_current_device();
  launch_pair_count(summary, shape, Span::of({0, size(2), 0}, {0, size(3), 0}, window), count,
                    stream);
}

}  // namespace tilewave
