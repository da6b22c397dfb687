// What the warps of the backward pass's main kernels, narrow.cu and wide.cu, share. The formulas,
// the warp roles and the timeline of a step are in docs/kernels-backward.md.
//
// An item is one tile of keys. Its K and V stay in shared memory, and its dK and dV in the
// registers of two consumer warpgroups, while the producer streams the query tiles that see it.
// Each of those is a step, and yields a term of dQ.
//
//   k_pipe          guards K and the Item that comes with it
//   v_pipe          guards V, which an item without steps does not load
//   q_pipe          guards Q, its rows' lse and delta, and the Step that comes with them
//   grad_out_pipe   guards dO, and O if the kernel computes delta
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/backward/semaphore.cuh"
#include "attention/common/alibi.cuh"
#include "attention/common/block_pair.cuh"
#include "attention/common/column_values.cuh"
#include "attention/common/dropout.cuh"
#include "attention/common/row_ranges.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softcap.cuh"
#include "attention/common/sums.cuh"
#include "attention/kernels.h"
#include "attention/mask/dense_mask.cuh"
#include "attention/mask/gradient.cuh"
#include "attention/plan/tuning.h"
#include "sm90/global_memory.cuh"
#include "sm90/pipe.cuh"

namespace tilewave::attention::backward {

using namespace sm90;

inline constexpr int kConsumerWarps = BackwardPlan::kConsumerWarps;
inline constexpr int kThreads = 3 * kWarpgroupThreads;

template <class Element, int kIndex>
struct Config {
  using T = Element;
  static constexpr BackwardTuning kTuning = kBackwardTunings[kIndex];
  static constexpr int kBlocks = blocks_per_item(kTuning.head_dim);
  static constexpr int kHeadDim = kTuning.head_dim / kBlocks;  // This block's share.
  static constexpr int kValueDim = kTuning.value_dim / kBlocks;
  static constexpr bool kRelays = kTuning.dq_mode == DqMode::kRelayed;
  static constexpr bool kHasAllKeys = kTuning.dq_mode == DqMode::kWhole;
  static constexpr bool kHasDqWriters = !is_wide(kHeadDim) && !kHasAllKeys;
  static constexpr bool kOrderedDq = covers(kTuning.features, kWithDeterminism) && !kHasAllKeys;
  static constexpr bool kMasks = covers(kTuning.features, kWithMasks);
  static constexpr bool kDropout = covers(kTuning.features, kWithDropout);
  static constexpr bool kSpans = covers(kTuning.features, kWithSpans);
  static constexpr bool kAlibi = covers(kTuning.features, kWithAlibi);
  static constexpr bool kSoftcap = covers(kTuning.features, kWithSoftcap);
  using Span = SpanIf<kSpans>;
  static constexpr int kQueries = kTuning.tile_queries;
  static constexpr int kKeys = kTuning.tile_keys;
  static constexpr int kKStages = kTuning.k_stages;
  static constexpr int kQStages = kTuning.q_stages;
  static constexpr int kGradOutStages = kTuning.grad_out_stages;
  static constexpr bool kInterleaves = kTuning.interleaves;
  static constexpr bool kCutsFirst = kTuning.cuts_first;
  static constexpr bool kKInRegisters = kTuning.k_in_registers;
  static constexpr bool kVInRegisters = kTuning.v_in_registers;
};

struct Nothing {};

template <class C>
struct Params {
  using T = typename C::T;

  MapFor<C::kSpans> q, k, v, grad_out;
  [[no_unique_address]] std::conditional_t<C::kHasAllKeys, TensorMap, Nothing> out;
  const float* grad_lse;
  float* delta;
  const RowShift* shifts;
  Rows<T> grad_q, grad_k, grad_v;
  Sums q_sums, k_sums, v_sums;
  unsigned* tickets;
  int* semaphores;  // Null unless key tiles add to dQ in order.
  float* overflows;
  Shape shape;
  Schedule schedule;
  Stagger stagger;
  int heads_per_item;
  Walk walk;
  bool owns_keys;  // An item's dK and dV are final, not terms of a sum.
  float scale;
  float logit_scale;
  // An extreme scale cannot be folded into the exponent's factor. Every step then takes the path of
  // Step::kScaled, and the factor is 1.
  bool scale_first;
  float factor_log2;
  float inverse_factor;
  float hidden_score;  // The infinity that the factor turns into a weight of 0.
  DenseMask mask;
  MaskGradient mask_gradient;
  DropoutParams dropout;
  Sequences sequences;
  Softcap softcap;
  AlibiBias alibi;
};

template <class C>
struct Item {
  TileOrigin keys;  // Its row is negative once the work has run out.
  int first_head;
  Tiles queries;
  int steps;
  [[no_unique_address]] typename C::Span span;
};

// What a consumer warp keeps of an item. It has no registers to spare for the span.
template <class C>
struct HeldItem {
  TileOrigin keys;
  const typename C::Span& span;
};

struct alignas(16) Step {
  int head;
  int row;
  std::uint32_t flags;  // The bits of its TileBlocks, and those below.
  union {
    int earlier_tiles;  // In the wide kernel: the count at which its semaphore lets it add to dQ.
    int key_limit;      // With all the keys in one tile: that of its first query.
  };

  static constexpr std::uint32_t kCut = 1 << 16;      // As in Tiles.
  static constexpr std::uint32_t kShifted = 1 << 17;  // A query's RowShift has parts.
  static constexpr std::uint32_t kLast = 1 << 18;     // No later key tile adds to its part of dQ.
  static constexpr std::uint32_t kScaled = 1 << 19;   // The scores become logits first.
};

// A semaphore whose additions a dQ writer has finished, on its way to release_semaphores().
struct PendingRelease {
  Semaphore semaphore;
  bool is_last;
};

inline constexpr int kReleaseStages = 4;

// `Scratch` is what a kernel's consumer warpgroups keep among themselves.
template <class C, class Scratch>
struct Shared {
  SharedTile<typename C::T, C::kKeys, C::kHeadDim> k[C::kKStages];
  SharedTile<typename C::T, C::kKeys, C::kValueDim> v[1];
  SharedTile<typename C::T, C::kQueries, C::kHeadDim> q[C::kQStages];
  SharedTile<typename C::T, C::kQueries, C::kValueDim> grad_out[C::kGradOutStages];
  Scratch scratch;
  Mailboxes<C::kBlocks, 2 * kConsumerWarps, C::kKeys / 2> mail;  // For S and dP.
  // Rows past q_len get an lse of infinity, which makes their P 0. See stored_position().
  alignas(16) float lse_log2[C::kQStages][C::kQueries], delta[C::kQStages][C::kQueries];
  alignas(16) float largest[C::kQStages][C::kQueries];  // Only in a Step::kShifted.
  Step step[C::kQStages];
  Item<C> item[C::kKStages];
  Pipe<C::kKStages> k_pipe;
  Pipe<1> v_pipe;
  Pipe<C::kQStages> q_pipe;
  Pipe<C::kGradOutStages> grad_out_pipe;
  Barrier ds_written;  // See delayed_dq.cuh and dq_writer.cuh for the rest.
  Pipe<1> handover[2];
  PendingRelease pending_releases[kReleaseStages][2];
  Pipe<kReleaseStages> release_pipe;
};

template <class C>
struct Stages {
  Stage<C::kKStages> k;
  Stage<1> v;
  Stage<C::kQStages> q;
  Stage<C::kGradOutStages> grad_out;

  __device__ __forceinline__ void next_step() {
    q.advance();
    grad_out.advance();
  }
};

// The next item, for any warp but the producer. That warp must release `k_pipe` afterwards.
template <class C, class Scratch>
__device__ __forceinline__ Item<C> receive_item(Shared<C, Scratch>& shared,
                                                Stage<C::kKStages> stage) {
  shared.k_pipe.wait(stage);
  const Item<C>& sent = shared.item[stage.index];
  return {.keys = {uniform(sent.keys.batch), uniform(sent.keys.head), uniform(sent.keys.row)},
          .first_head = uniform(sent.first_head),
          .queries = {uniform(sent.queries.begin), uniform(sent.queries.end),
                      uniform(sent.queries.first_uncut),
                      C::kSpans ? uniform(sent.queries.uncut_limit) : 0},
          .steps = uniform(sent.steps),
          .span = sent.span};
}

// The step that came with the current q, for a consumer warp that has waited for it.
template <class C, class Scratch>
__device__ __forceinline__ Step receive_step(Shared<C, Scratch>& shared, Stage<C::kQStages> stage) {
  const Step sent = shared.step[stage.index];
  Step step{uniform(sent.head), uniform(sent.row), uniform(sent.flags), {0}};
  if constexpr (C::kOrderedDq && !C::kHasDqWriters)
    step.earlier_tiles = uniform(sent.earlier_tiles);
  if constexpr (C::kHasAllKeys) step.key_limit = uniform(sent.key_limit);
  return step;
}

template <class C>
__device__ __forceinline__ bool is_dq_ordered(const Params<C>& params) {
  return C::kRelays || (C::kOrderedDq && params.semaphores != nullptr);
}

// A dS that overflowed float16 has left no finite entry in its key's row of dK. `sample` is a sum
// of entries, one or more from each of the thread's keys.
template <class C>
__device__ __forceinline__ void note_overflow(const Params<C>& params, float sample) {
  if constexpr (std::is_same_v<typename C::T, __half>) {
    atomic_add_if(!isfinite(sample), params.overflows, 1.0F);
  }
}

// Whether this item has no first step in which to compute the previous item's delayed dQ.
template <class C>
__device__ __forceinline__ bool must_flush(const Item<C>& item) {
  return item.keys.row < 0 || item.steps == 0;
}

}  // namespace tilewave::attention::backward
