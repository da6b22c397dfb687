// What the producer and the consumers of the forward pass share. The warp roles and the timeline of
// a step are in docs/kernels-forward.md.
//
// An item is one tile of queries, of which each consumer warpgroup owns 64. A step is one key tile,
// from the last to the first, leaving out those that the mask hides.
//
// In a tuning that trims, a warpgroup whose queries all lie past the end skips the item. One that
// comes straight from another item, and sees only the first kNarrowKeys of the last key tile,
// computes S and P for those keys alone.
//
//   q_pipe           guards Q and the item that comes with it
//   k_pipe, v_pipe   guard K, with the Step that comes with it, and V
//   bias_pipe        guards a tile of an additive mask, in the steps that have one
//   named barriers   ping-pong: the warpgroups issue their products in rotation, so that one's
//                    softmax overlaps another's products
#pragma once

#include <type_traits>

#include "attention/common/alibi.cuh"
#include "attention/common/block_pair.cuh"
#include "attention/common/dropout.cuh"
#include "attention/common/row_ranges.cuh"
#include "attention/common/row_shift.cuh"
#include "attention/common/rows.cuh"
#include "attention/common/softcap.cuh"
#include "attention/mask/dense_mask.cuh"
#include "attention/plan/tuning.h"
#include "sm90/global_memory.cuh"
#include "sm90/pipe.cuh"

namespace tilewave::attention::forward {

using namespace sm90;

template <class Element, int kIndex>
struct Config {
  using T = Element;
  static constexpr ForwardTuning kTuning = kForwardTunings[kIndex];
  static constexpr int kBlocks = blocks_per_item(kTuning.head_dim);
  static constexpr int kHeadDim = kTuning.head_dim / kBlocks;  // This block's share.
  static constexpr int kValueDim = kTuning.value_dim / kBlocks;
  static constexpr bool kMasks = covers(kTuning.features, kWithMasks);
  static constexpr bool kDropout = covers(kTuning.features, kWithDropout);
  static constexpr bool kSpans = covers(kTuning.features, kWithSpans);
  static constexpr bool kAlibi = covers(kTuning.features, kWithAlibi);
  static constexpr bool kSoftcap = covers(kTuning.features, kWithSoftcap);
  static constexpr bool kAlwaysCaps = kTuning.always_caps();
  static constexpr int kWarpgroups = kTuning.warpgroups;
  static constexpr int kQueries = 64 * kWarpgroups;
  static constexpr int kKeys = kTuning.tile_keys;
  static constexpr int kQStages = kTuning.q_stages;
  static constexpr int kKvStages = kTuning.kv_stages;
  static constexpr int kBiasStages = kTuning.bias_stages;
  static constexpr bool kQInRegisters = kTuning.q_in_registers;
  static constexpr bool kPingPong = kTuning.ping_pong;
  static constexpr bool kTrims = kTuning.trims;
  static_assert(!kTrims || (!kMasks && !kSpans));
  static constexpr int kNarrowKeys = kTrims ? ceil_div(kKeys, 32) * 16 : kKeys;
  static constexpr int kThreads = (1 + kWarpgroups) * kWarpgroupThreads;
  static constexpr int kProducerRegisters = kWarpgroups == 3 ? 32 : (kMasks || kSpans ? 40 : 24);
  static constexpr int kConsumerRegisters = kWarpgroups == 3 ? 160 : (kMasks || kSpans ? 232 : 240);
};

struct NoBias {};

template <class C>
struct Params {
  MapFor<C::kSpans> q, k, v;
  [[no_unique_address]] std::conditional_t<(C::kBiasStages > 0), TensorMap, NoBias> bias;
  Rows<typename C::T> out;
  float* lse;
  RowShift* shifts;  // May be null.
  unsigned* tickets;
  Shape shape;
  Schedule schedule;
  float scale;
  // The softmax applies the scale for free, unless that is 0, negative or extreme, or a mask has to
  // be added after it. Scores are then scaled first, and the softmax's factor is 1.
  bool scale_first;
  float factor;
  float factor_log2;
  DenseMask mask;
  bool loads_bias;
  DropoutParams dropout;
  Sequences sequences;
  Softcap softcap;
  const float* sinks;
  AlibiBias alibi;
};

// What an item has only in kernels with spans.
struct SpanInfo {
  Span span;
  int lowest_key;       // The first key of its last step.
  int first_uncut_key;  // Tiles before this key cross the left edge of a query's window.
  float sink;
};

struct NoSpanInfo {
  [[no_unique_address]] NoSpan span;
};

template <class C>
struct ItemOf {
  TileOrigin origin;
  // Tiles from this key on take the slow path: they hold a key that is past the end or after a
  // query's window, or their scores have to be scaled first.
  int first_cut_key;
  int steps;       // 0 once the work has run out.
  int has_values;  // Whether any step adds mask entries. All its steps then scale first.
  [[no_unique_address]] std::conditional_t<C::kSpans, SpanInfo, NoSpanInfo> span_info;
};

// Sent only in kernels with masks. Otherwise it follows from the number of steps that are left.
struct Step {
  int first_key;
  TileBlocks blocks;
};

template <class C>
struct Shared {
  SharedTile<typename C::T, C::kQueries, C::kHeadDim> q[C::kQStages];
  SharedTile<typename C::T, C::kKeys, C::kHeadDim> k[C::kKvStages];
  SharedTile<typename C::T, C::kKeys, C::kValueDim> v[C::kKvStages];
  Mailboxes<C::kBlocks, 4 * C::kWarpgroups, C::kKeys> mail;
  ItemOf<C> item[C::kQStages];
  Step step[C::kKvStages];
  Pipe<C::kQStages> q_pipe;
  Pipe<C::kKvStages> k_pipe, v_pipe;
  Pipe<larger(C::kBiasStages, 1)> bias_pipe;
};

// These follow Shared only in a launch that loads them. Other masks need that memory as L1.
template <class C>
using BiasTiles = SharedTile<typename C::T, C::kQueries, C::kKeys>[larger(C::kBiasStages, 1)];

template <class C>
__device__ __forceinline__ BiasTiles<C>& bias_tiles(Shared<C>& shared) {
  // nvcc 13.0 does not round `&shared + 1` up to the struct's alignment.
  return *reinterpret_cast<BiasTiles<C>*>(reinterpret_cast<char*>(&shared) + sizeof(shared));
}

}  // namespace tilewave::attention::forward
