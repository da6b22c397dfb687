// The tile sizes and pipeline depths of the 16-bit kernels. Each row is compiled for both dtypes.
// A call takes, of the rows that can serve it, the one with the least head dim, and then the
// least extras and features; a short backward pass takes a row that needs no zeroed sums. Rates are
// TFLOP/s on an H200, for the benchmark's workloads of those names.
#pragma once

#include <array>
#include <cstdint>

namespace tilewave::attention {

// Each includes the ones before it. From kMasks on, tiles consist of whole blocks of the mask.
enum class Features : std::uint8_t { kPlain, kDeterminism, kMasks, kDropout };

// So does each of these. kSpans serves windows, the bottom-right diagonal, packed sequences and
// sinks. They have rows of their own, so that other calls do not pay for their registers.
enum class Extras : std::uint8_t { kNone, kSpans, kSoftcap };

struct ForwardTuning {
  int head_dim;
  int value_dim;
  Features features;
  int warpgroups;  // That compute; each takes 64 queries.
  int tile_keys;
  int q_stages;
  int kv_stages;
  bool q_in_registers;  // Then its stage is free for the next item's q almost at once.
  bool ping_pong;
  Extras extras = Extras::kNone;
  bool trims = false;  // See forward/config.cuh.
};

// On an H100 it gains 4 to 11% just past a tile's edge. It would cost the first row 3% at
// nanogpt-1k, and the rows with extras up to 6%.
constexpr ForwardTuning trimming(ForwardTuning row) {
  row.trims = true;
  return row;
}

// Dims, features, warpgroups, keys, stages of q and of k and v, q_in_registers, ping_pong.
inline constexpr std::array kForwardTunings{
    // Less padding: nanogpt-1k 319, against 278 with the next row.
    ForwardTuning{64, 64, Features::kPlain, 2, 128, 2, 4, true, false},
    // A third warpgroup hides more of the softmax: d64-full-4k 543, against 469 with the row above.
    trimming({64, 64, Features::kPlain, 3, 128, 2, 4, false, true}),
    ForwardTuning{64, 64, Features::kMasks, 2, 128, 2, 4, false, false},
    ForwardTuning{64, 64, Features::kDropout, 2, 128, 2, 4, false, false},
    ForwardTuning{64, 64, Features::kPlain, 2, 128, 2, 4, false, false, Extras::kSpans},
    ForwardTuning{64, 64, Features::kPlain, 2, 128, 2, 4, false, false, Extras::kSoftcap},
    ForwardTuning{64, 64, Features::kDropout, 2, 128, 2, 4, false, false, Extras::kSoftcap},
    ForwardTuning{96, 96, Features::kMasks, 2, 128, 1, 3, true, true},
    // Turns make llama3-8b 0.6% slower, and q in shared memory 0.8% more.
    trimming({128, 128, Features::kPlain, 2, 128, 1, 3, true, false}),
    ForwardTuning{128, 128, Features::kMasks, 2, 128, 2, 2, false, true},
    ForwardTuning{128, 128, Features::kDropout, 2, 128, 2, 2, false, true},
    ForwardTuning{128, 128, Features::kPlain, 2, 128, 1, 3, true, false, Extras::kSpans},
    ForwardTuning{128, 128, Features::kPlain, 2, 128, 1, 3, true, true, Extras::kSoftcap},
    ForwardTuning{128, 128, Features::kDropout, 2, 128, 2, 2, false, true, Extras::kSoftcap},
    ForwardTuning{192, 128, Features::kMasks, 2, 128, 1, 2, false, true},
    trimming({256, 256, Features::kPlain, 2, 80, 1, 2, false, true}),
    ForwardTuning{256, 256, Features::kDropout, 2, 64, 1, 2, false, true},
    ForwardTuning{256, 256, Features::kPlain, 2, 80, 1, 2, false, true, Extras::kSpans},
    ForwardTuning{256, 256, Features::kPlain, 2, 80, 1, 2, false, true, Extras::kSoftcap},
    ForwardTuning{256, 256, Features::kDropout, 2, 64, 1, 2, false, true, Extras::kSoftcap},
};

struct DecodeTuning {
  int head_dim;
  int stages;  // Each holds 64 rows of k or of v.
  int blocks_per_sm;
};

inline constexpr std::array kDecodeTunings{
    DecodeTuning{64, 6, 3},
    // A deeper ring is slower: decode takes 0.133 ms, against 0.136 with 6 stages.
    DecodeTuning{128, 4, 2},
    DecodeTuning{256, 4, 1},
};

// How the key tiles' terms of grad_q come together.
enum class DqMode : std::uint8_t {
  kSummed,   // The first kernel zeroes float sums, all add to them, and a last kernel rounds them.
  kRelayed,  // The first key tile to get there stores its term, and the last one rounds the sum.
  kWhole,    // One tile has all the keys. It needs no sums, and finds delta itself.
};

// Up to this many keys, a relay is faster than the plain row.
struct RelayedKeys {
  int full;  // Without groups of three or more, for which choices.cpp has lower limits.
  int causal;
  int grouped;  // Causal, with groups of four or more query heads that divide into threes or fours.
};

struct BackwardTuning {
  int head_dim;
  Features features;
  int tile_queries;
  int tile_keys;
  int k_stages;
  int v_stages;
  int q_stages;
  int grad_out_stages;
  bool kv_in_registers;
  bool cuts_first;  // Unseen scores go before the exponential, which then runs on into dS.
  Extras extras = Extras::kNone;
  DqMode dq_mode = DqMode::kSummed;
  RelayedKeys relayed_keys{};
};

constexpr BackwardTuning relayed(BackwardTuning row, RelayedKeys up_to) {
  row.dq_mode = DqMode::kRelayed;
  row.relayed_keys = up_to;
  return row;
}

// Dim, features, queries, keys, stages of k, v, q and grad_out, kv_in_registers, cuts_first.
inline constexpr std::array kBackwardTunings{
    // Cutting first makes d64-full-4k 9% faster.
    BackwardTuning{64, Features::kPlain, 128, 128, 2, 2, 2, 2, true, true},
    BackwardTuning{64, Features::kDeterminism, 64, 256, 2, 1, 2, 2, false, false, Extras::kNone,
                   DqMode::kWhole},
    relayed({64, Features::kDeterminism, 128, 128, 2, 2, 2, 2, true, true},
            {.full = 768, .causal = 2304, .grouped = 2304}),
    BackwardTuning{64, Features::kMasks, 128, 128, 2, 2, 2, 2, true, false},
    BackwardTuning{64, Features::kDropout, 128, 128, 2, 2, 2, 2, false, false},
    BackwardTuning{64, Features::kPlain, 128, 128, 2, 2, 2, 2, true, true, Extras::kSpans},
    BackwardTuning{64, Features::kPlain, 128, 128, 2, 2, 2, 2, true, false, Extras::kSoftcap},
    BackwardTuning{64, Features::kDropout, 128, 128, 2, 2, 2, 2, false, false, Extras::kSoftcap},
    BackwardTuning{96, Features::kMasks, 64, 128, 2, 1, 2, 2, false, false},
    // Cutting first makes dit 6% slower.
    BackwardTuning{128, Features::kPlain, 64, 128, 2, 1, 2, 2, false, false},
    relayed({128, Features::kDeterminism, 64, 128, 2, 1, 2, 2, false, false},
            {.full = 1280, .causal = 2304, .grouped = 3584}),
    BackwardTuning{128, Features::kMasks, 64, 128, 2, 1, 2, 2, false, false},
    BackwardTuning{128, Features::kDropout, 64, 128, 2, 1, 2, 2, false, false},
    BackwardTuning{128, Features::kPlain, 64, 128, 2, 1, 2, 2, false, false, Extras::kSpans},
    BackwardTuning{128, Features::kPlain, 64, 128, 2, 1, 2, 2, false, false, Extras::kSoftcap},
    BackwardTuning{128, Features::kDropout, 64, 128, 2, 1, 2, 2, false, false, Extras::kSoftcap},
    BackwardTuning{256, Features::kPlain, 64, 80, 1, 1, 2, 1, false, false},
    BackwardTuning{256, Features::kDeterminism, 64, 80, 1, 1, 2, 1, false, false},
    BackwardTuning{256, Features::kDropout, 64, 64, 1, 1, 2, 2, false, false},
    BackwardTuning{256, Features::kPlain, 64, 80, 1, 1, 2, 1, false, false, Extras::kSpans},
    BackwardTuning{256, Features::kPlain, 64, 80, 1, 1, 2, 1, false, false, Extras::kSoftcap},
    BackwardTuning{256, Features::kDropout, 64, 64, 1, 1, 2, 2, false, false, Extras::kSoftcap},
};

}  // namespace tilewave::attention
