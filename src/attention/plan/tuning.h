// The 16-bit kernels that are compiled: one for each tuning in these tables and each dtype. Of the
// tunings that are wide enough for a call and have all of its features, choices.cpp takes the
// leanest: that with the least head dim, and then the fewest features. Rates are TFLOP/s on an
// H200, for the benchmark's workloads of those names.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/integers.h"

namespace tilewave::attention {

// What a kernel is compiled to handle, or what a call needs: any combination of these flags. A call
// pays in registers for every feature of its kernel, including those that it does not use.
using Features = unsigned;
inline constexpr Features kWithDeterminism = 1 << 0;  // Only the backward pass asks for this.
inline constexpr Features kWithMasks = 1 << 1;  // Tiles must then be whole blocks of the mask.
inline constexpr Features kWithDropout = 1 << 2;
inline constexpr Features kWithSpans = 1 << 3;  // Windows, bottom_right, packed sequences, sinks.
inline constexpr Features kWithSoftcap = 1 << 4;
inline constexpr Features kWithAlibi = 1 << 5;
inline constexpr Features kWithAll = ~0U;  // So every call finds a kernel, even with a new flag.

constexpr bool covers(Features compiled, Features needed) { return (needed & ~compiled) == 0; }

TILEWAVE_HOST_DEVICE constexpr bool is_wide(int head_dim) { return head_dim > 128; }

// A wider head is shared by a pair of blocks: see common/block_pair.cuh.
inline constexpr int kColumnsPerBlock = 256;
TILEWAVE_HOST_DEVICE constexpr int blocks_per_item(int head_dim) {
  return ceil_div(head_dim, kColumnsPerBlock);
}

struct ForwardTuning {
  int head_dim;
  int value_dim = head_dim;
  Features features = 0;
  int warpgroups = 2;  // Of consumers. Each takes 64 queries.
  int tile_keys = head_dim == 256 ? 80 : 128;
  int q_stages = head_dim == 64 ? 2 : 1;
  int kv_stages = head_dim == 64 ? 4 : (head_dim <= 128 && q_stages == 1 ? 3 : 2);
  bool q_in_registers = false;  // Its stage is then free for the next item's Q almost at once.
  bool ping_pong = head_dim > 64;
  // Skips work at ragged edges: see forward/config.cuh. On an H100 that gains 4 to 11% just past a
  // tile's edge. It would cost the first tuning 3% at nanogpt-1k, and those with spans up to 6%.
  bool trims = false;
  int bias_stages = 0;  // For tiles of an additive mask, if TMA can load them.

  // Such a kernel does not test whether the call has a cap, so it serves only those that do.
  constexpr bool always_caps() const {
    return covers(features, kWithSoftcap) && !covers(features, kWithMasks);
  }
};

inline constexpr auto kForwardTunings = std::to_array<ForwardTuning>({
    // Less padding: nanogpt-1k 319, against 278 with three warpgroups.
    {.head_dim = 64, .q_in_registers = true},
    // A third warpgroup hides more of the softmax: d64-full-4k 543, against 469 with two.
    {.head_dim = 64, .warpgroups = 3, .ping_pong = true, .trims = true},
    // Ping-pong makes t5-bias 3% faster, and long causal rows under a boolean mask 3% slower.
    {.head_dim = 64, .features = kWithMasks, .ping_pong = true, .bias_stages = 2},
    {.head_dim = 64,
     .features = kWithMasks | kWithDropout,
     .q_in_registers = true,
     .ping_pong = true,
     .bias_stages = 2},
    {.head_dim = 64, .features = kWithSpans},
    {.head_dim = 64, .features = kWithSpans | kWithSoftcap},
    {.head_dim = 64, .features = kWithAll},
    {.head_dim = 96, .features = kWithMasks, .q_in_registers = true},
    // Ping-pong makes llama3-8b 0.6% slower, and Q in shared memory 0.8% more.
    {.head_dim = 128, .q_in_registers = true, .ping_pong = false, .trims = true},
    {.head_dim = 128, .features = kWithMasks, .q_stages = 2, .bias_stages = 1},
    {.head_dim = 128, .features = kWithMasks | kWithDropout, .q_stages = 2},
    {.head_dim = 128, .features = kWithSpans, .q_in_registers = true, .ping_pong = false},
    {.head_dim = 128, .features = kWithSpans | kWithSoftcap, .q_in_registers = true},
    {.head_dim = 128, .features = kWithAll, .q_stages = 2},
    {.head_dim = 160, .tile_keys = 96, .q_in_registers = true},
    {.head_dim = 192, .value_dim = 128, .features = kWithMasks},
    {.head_dim = 256, .trims = true},
    {.head_dim = 256, .features = kWithMasks | kWithDropout, .tile_keys = 64},
    {.head_dim = 256, .features = kWithSpans},
    {.head_dim = 256, .features = kWithSpans | kWithSoftcap},
    {.head_dim = 256, .features = kWithAll, .tile_keys = 64},
    {.head_dim = 512, .tile_keys = 64},
    {.head_dim = 512, .features = kWithAll, .tile_keys = 64},
});

// Decoding tests for its features at run time. plan.cpp takes the first that is wide enough.
struct DecodeTuning {
  int head_dim;
  int stages;  // Each holds 64 rows of K or of V.
  int blocks_per_sm;
};

inline constexpr auto kDecodeTunings = std::to_array<DecodeTuning>({
    {.head_dim = 64, .stages = 6, .blocks_per_sm = 3},
    // A deeper ring is slower: decode takes 0.133 ms, against 0.136 with 6 stages.
    {.head_dim = 128, .stages = 4, .blocks_per_sm = 2},
    {.head_dim = 256, .stages = 4, .blocks_per_sm = 1},
});

// How the terms that the key tiles contribute to dQ are added up.
enum class DqMode : std::uint8_t {
  kSummed,   // Preprocess zeroes float32 sums, all tiles add to them, and postprocess rounds them.
  kRelayed,  // A relay: tiles go in order. The first stores its term, and the last rounds the sum.
  kWhole,    // One tile has all the keys. It needs no sums, and computes delta itself.
};

// Up to this many keys, a relay is faster than kSummed.
struct RelayedKeys {
  int full;  // Without groups of three or more, for which choices.cpp has lower limits.
  int causal;
  int grouped;  // Causal, with groups of four or more query heads that divide into threes or fours.
};

struct BackwardTuning {
  int head_dim;
  int value_dim = head_dim;
  Features features = 0;
  int tile_queries = head_dim == 64 ? 128 : 64;
  int tile_keys = head_dim == 256 ? 80 : 128;
  int k_stages = head_dim > 128 ? 1 : 2;  // nvcc 13.0 cannot call is_wide() in a default.
  int q_stages = 2;
  // Beside 80 wide keys, or a pair's mailboxes, a second does not fit.
  int grad_out_stages = tile_keys == 80 || head_dim == 512 ? 1 : 2;
  bool k_in_registers = false;
  bool v_in_registers = tile_queries == 128;  // Its one stage is then free at once.
  // Hides unseen scores before the exponential, so that no branch lies between that and dS.
  bool cuts_first = false;
  bool interleaves = false;  // See backward/wide.cu.
  DqMode dq_mode = DqMode::kSummed;
  RelayedKeys relayed_keys{};
};

inline constexpr auto kBackwardTunings = std::to_array<BackwardTuning>({
    // Cutting first makes d64-full-4k 9% faster.
    {.head_dim = 64, .k_in_registers = true, .cuts_first = true},
    {.head_dim = 64,
     .features = kWithDeterminism,
     .tile_queries = 64,
     .tile_keys = 256,
     .dq_mode = DqMode::kWhole},
    {.head_dim = 64,
     .features = kWithDeterminism,
     .k_in_registers = true,
     .cuts_first = true,
     .dq_mode = DqMode::kRelayed,
     .relayed_keys = {.full = 768, .causal = 2304, .grouped = 2304}},
    {.head_dim = 64, .features = kWithDeterminism | kWithMasks, .k_in_registers = true},
    {.head_dim = 64, .features = kWithDeterminism | kWithMasks | kWithDropout},
    {.head_dim = 64, .features = kWithSpans, .k_in_registers = true, .cuts_first = true},
    {.head_dim = 64, .features = kWithSpans | kWithSoftcap, .k_in_registers = true},
    {.head_dim = 64, .features = kWithAll},
    {.head_dim = 96, .features = kWithDeterminism | kWithMasks},
    {.head_dim = 128},  // Cutting first makes dit 6% slower.
    {.head_dim = 128,
     .features = kWithDeterminism,
     .dq_mode = DqMode::kRelayed,
     .relayed_keys = {.full = 1280, .causal = 2304, .grouped = 3584}},
    {.head_dim = 128, .features = kWithDeterminism | kWithMasks},
    {.head_dim = 128, .features = kWithDeterminism | kWithMasks | kWithDropout},
    {.head_dim = 128, .features = kWithSpans},
    {.head_dim = 128, .features = kWithSpans | kWithSoftcap},
    {.head_dim = 128, .features = kWithAll},
    {.head_dim = 160, .tile_keys = 96},
    // Interleaving makes deepseek 11% faster. The other wide tunings have no room for it.
    {.head_dim = 192, .value_dim = 128, .tile_keys = 96, .q_stages = 3, .interleaves = true},
    {.head_dim = 256},
    {.head_dim = 256, .features = kWithDeterminism},
    {.head_dim = 256, .features = kWithDeterminism | kWithMasks | kWithDropout, .tile_keys = 64},
    {.head_dim = 256, .features = kWithSpans},
    {.head_dim = 256, .features = kWithSpans | kWithSoftcap},
    {.head_dim = 256, .features = kWithAll, .tile_keys = 64},
    {.head_dim = 512, .tile_keys = 64},
    {.head_dim = 512, .features = kWithAll, .tile_keys = 64},
});

}  // namespace tilewave::attention
