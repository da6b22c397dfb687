// What a call launches: the path, the tuning, the schedule and the layout of the workspace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

#include "attention/plan/mask_plan.h"
#include "attention/plan/packing.h"
#include "attention/plan/request.h"
#include "attention/plan/schedule.h"
#include "attention/plan/workspace.h"

namespace tilewave::attention {

struct ForwardPlan {
  int tuning;  // An index into kForwardTunings.
  Schedule schedule;
  Region counter;
  MaskPlan mask;
  PackingPlan packing;
  std::size_t workspace_bytes;
};

// For a few queries. The queries of `packed_heads` heads that share a KV head are stacked, head by
// head, and cut into row tiles. The keys are cut into splits. A block takes one tile and one split.
struct DecodePlan {
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;

  int tuning;  // An index into kDecodeTunings.
  int packed_heads;
  int row_tiles;
  int items;   // Row tiles in the whole call.
  Tiles keys;  // That any query sees.
  int splits;
  int tiles_per_split;
  Region partial_out, partial_totals;  // With more than one split: each one's results, in float.
  MaskPlan mask;
  std::size_t workspace_bytes;
};

// For either pass over many small windows with a bias: see small/scores.cuh.
struct SmallPlan {
  static constexpr int kSide = 64;  // The most queries, keys and columns.
  static constexpr int kForwardBlocksPerSm = 4;
  static constexpr int kBackwardBlocksPerSm = 2;

  int splits;     // Blocks that share a head's batch.
  MaskPlan mask;  // Empty, as it needs no summary.
  MaskGradientPlan mask_gradient;
  PackingPlan packing;
  std::size_t workspace_bytes;
};

// The order in which an item of the backward pass visits its query tiles.
enum class Walk : std::uint8_t {
  kByHead,  // One head after another, each from its first tile.
  // From the last tile to the first, with all heads at each. Every item has the last tile, even
  // under a causal mask, so items that start together read the same queries at the same time.
  kBack,
  // As kBack in a cohort's even waves. The items of an odd wave start at different times but end
  // together, so they go from their first tile to the last.
  kZigzag,
};

struct BackwardPlan {
  static constexpr int kConsumerWarps = 8;

  int tuning;  // An index into kBackwardTunings.
  bool wide;   // Whether that is for backward/wide.cu.
  Schedule schedule;
  Stagger stagger;
  Walk walk;

  // An item processes this many of a KV head's query heads. If that is all of them, it stores its
  // dK and dV. Otherwise several items add theirs up in `k_sums` and `v_sums`.
  int heads_per_item;

  // These come first, take `zeroed_bytes` and are zeroed by preprocess. `semaphores` order the
  // additions to dQ: each strip of 16 queries has one for each consumer warpgroup of an item.
  Region q_sums, k_sums, v_sums, counter, semaphores;
  Region overflows;  // In float16: a float that counts them, for backward/repair.cu.
  std::size_t zeroed_bytes;

  Region relayed_sums;  // In place of `q_sums`.
  Region delta;
  Region shifts;  // Unless the call has `lse_parts`: see common/row_shift.cuh.
  MaskPlan mask;
  MaskGradientPlan mask_gradient;
  PackingPlan packing;
  std::size_t workspace_bytes;
};

// For either pass in float32: see float32/split.cuh.
struct Float32Plan {
  static constexpr int kOwnRows = 128;
  static constexpr int kStreamedRows = 64;

  struct Split {
    Region halves;  // Empty for k and v if they borrow the memory of grad_v and grad_k.
    Region units;
  };

  int head_dim;  // Of the kernels: 64 or 128.
  Schedule by_query, by_key;
  Split q, k, v, grad_out;
  Region delta, largest, inverse_sum;
  Region sink_terms;
  MaskPlan mask;
  MaskGradientPlan mask_gradient;
  PackingPlan packing;
  std::size_t workspace_bytes;
};

// The request's shape has no size of 0.
std::variant<ForwardPlan, DecodePlan, SmallPlan, Float32Plan> plan_forward(const Request& request);
std::variant<BackwardPlan, SmallPlan, Float32Plan> plan_backward(const Request& request);

}  // namespace tilewave::attention
