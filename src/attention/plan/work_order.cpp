#include "attention/plan/work_order.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "runtime/dtype.h"

namespace tilewave::attention {
namespace {

// How much of the 50 MB of L2 a cohort's streamed tiles may take.
constexpr std::int64_t kCohortBytes = std::int64_t{32} << 20;

// The limits for causal self-attention, fitted on an H100.
//
// With fewer tiles to a head, few items share what they stream, so staying in L2 matters more than
// balance: rounding a cohort up past its waves costs up to a quarter of the speed.
constexpr int kManyTiles = 24;
// The last cohort has at least this many waves, except with wide heads of up to kFewWideTiles.
constexpr double kLastWaves = 1.7;
constexpr int kFewWideTiles = 8;
// A forward cohort is one wave: two are 4 to 10% slower up to 512 tokens, as K and V leave L2. Wide
// heads of up to that many tokens gain another 3% from a cohort of less than a wave.
constexpr int kFewestWideTiles = 4;
constexpr double kWavesOfFewestTiles = 0.7;
// From this many queries over an item's heads, a backward cohort is two waves, with Walk::kZigzag.
constexpr int kLongItemQueries = 4096;
// A relay whose items have this many heads and query tiles also gains from two waves, up to 17%.
constexpr int kLongRelayHeads = 4;
constexpr int kLongRelayTiles = 64;

// Other causal calls gain 1 to 2% from walking back, from this many query tiles on.
constexpr int kTilesToWalkBack = 128;

// Each `sharing` consecutive heads stream the same tiles, so a cohort keeps them together. If all
// items are equally long and none waits for another, nothing is gained by mixing heads.
Schedule schedule_of(int heads, int tiles, bool mix_heads, int sharing,
                     std::int64_t streamed_bytes) {
  const std::int64_t runs = std::max<std::int64_t>(kCohortBytes / streamed_bytes, 1);
  const auto cohort = static_cast<int>(std::min<std::int64_t>(runs * sharing, heads));
  return {.heads = heads, .tiles = tiles, .cohort = mix_heads ? cohort : 1};
}

// Cohorts of about `waves` waves, for causal self-attention. With two waves, an SM that had a long
// item gets a short one next, so all SMs end together. That matters most in the last cohort.
Schedule schedule_in_waves(const Shape& shape, int heads, int tiles, int sharing, double waves) {
  const bool has_few_tiles = tiles < kManyTiles;
  const double runs = (waves * kSms / tiles / sharing) + (has_few_tiles ? 0 : 0.5);
  const int cohort = std::min(std::max(static_cast<int>(runs), 1) * sharing, heads);
  if (is_wide(shape.widest_dim()) && tiles <= kFewWideTiles) return {heads, tiles, cohort};
  int last = has_few_tiles ? 0 : heads % cohort;
  while (last < heads && 1.0 * last * tiles < kLastWaves * kSms)
    last += std::min(cohort, heads - last);
  return {.heads = heads, .tiles = tiles, .cohort = cohort, .last_cohort = last};
}

// Such backward items stream more than L2 holds, so they must read the same queries at one time.
bool has_long_items(const Shape& shape, int heads_per_item) {
  return std::int64_t{shape.q_len} * heads_per_item >= kLongItemQueries;
}

bool has_unequal_items(const Request& request) {
  return request.shape.causal || request.mask || request.needs_spans();
}

// What an item streams, for each row of the other side.
int bytes_per_key(const Request& request) {
  return element_bytes(request.dtype) * (request.shape.head_dim + request.shape.value_dim);
}
// Q, dO and the float32 sums of dQ, of the one query head that an item is at.
int bytes_per_query(const Request& request) { return 8 * request.shape.widest_dim(); }

int most_tiles(const Request& request, int length, int tile_rows) {
  return request.is_packed() ? Tiling::most_slots(length, request.segments, tile_rows)
                             : ceil_div(length, tile_rows);
}

Schedule schedule_within_l2(const Request& request, int tile_keys, int heads_per_item,
                            bool mix_heads) {
  const Shape& shape = request.shape;
  const std::int64_t streamed_bytes = std::int64_t{bytes_per_query(request)} * shape.q_len;
  return schedule_of(shape.batch * shape.heads / heads_per_item,
                     most_tiles(request, shape.kv_len, tile_keys), mix_heads, 1, streamed_bytes);
}

}  // namespace

bool is_causal_self_attention(const Request& request) {
  const Shape& shape = request.shape;
  return shape.causal && shape.q_len == shape.kv_len && !request.mask && !request.is_packed();
}

// Unequal items go longest first, which evens the SMs out.
double makespan(double items, double mean, double longest) {
  if (mean == longest) return std::ceil(items / kSms) * mean;
  return std::max(items / kSms * mean, longest);
}

Schedule schedule_by_query(const Request& request, int tile_queries) {
  const Shape& shape = request.shape;
  const int heads = shape.batch * shape.heads;
  const int tiles = most_tiles(request, shape.q_len, tile_queries);
  const double waves =
      is_wide(shape.widest_dim()) && tiles <= kFewestWideTiles ? kWavesOfFewestTiles : 1;
  if (is_causal_self_attention(request))
    return schedule_in_waves(shape, heads, tiles, shape.group(), waves);
  const std::int64_t kv_bytes =
      std::int64_t{bytes_per_key(request)} * shape.key_limit(shape.q_len - 1);
  return schedule_of(heads, tiles, has_unequal_items(request), shape.group(), kv_bytes);
}

// With ordered dQ, a head's items run a step or two apart, and each first idles that long for every
// item ahead of it. Short items therefore want many heads in flight. But each head in flight
// streams its sums through DRAM. On an H100, deterministic d256-full-4k keeps 86% of the usual
// speed with 8 heads and 65% with 32; nanogpt-2k keeps 52% and 79%.
Schedule ordered_schedule(const Request& request, const BackwardTuning& tuning,
                          int heads_per_item) {
  const int steps = ceil_div(request.shape.q_len, tuning.tile_queries);
  if (tuning.dq_mode == DqMode::kRelayed && is_causal_self_attention(request) &&
      heads_per_item >= kLongRelayHeads && steps >= kLongRelayTiles) {
    return schedule_by_key(request, tuning.tile_keys, heads_per_item);
  }
  Schedule schedule =
      schedule_within_l2(request, tuning.tile_keys, heads_per_item, /*mix_heads=*/true);
  const int least = steps < 32 ? 32 : (has_unequal_items(request) ? 16 : 8);
  const int wanted = std::min(std::max(schedule.cohort, least), schedule.heads);
  // Of nearby sizes, take that with the fullest remainder: a small cohort runs few items at a time.
  const auto gap = [&](int size) { return 1.0 * ((size - (schedule.heads % size)) % size) / size; };
  int best = wanted;
  for (int by = 1; by <= std::min(wanted / 2, 8); ++by) {
    for (const int size : {wanted + by, wanted - by}) {
      if (size <= schedule.heads && 4 * size >= 3 * wanted && gap(size) < gap(best)) best = size;
    }
  }
  schedule.cohort = best;
  return schedule;
}

// On an H200, d128-causal-1k is 9% faster at this distance than in cohorts. At half or twice the
// distance it is slower than in cohorts: items wait for each other, or their sums leave L2.
Stagger stagger_of(const Shape& shape, const BackwardTuning& tuning, const Schedule& schedule,
                   int heads_per_item) {
  constexpr double kStepsBehindLeader = 2.7;
  const auto steps = [&](int tile) {
    return query_tiles_of(shape, tile * tuning.tile_keys, tuning.tile_keys, tuning.tile_queries)
        .size();
  };
  const double mean_steps = heads_per_item * (1.0 * steps(0) + steps(schedule.tiles - 1)) / 2;
  const double tickets = kStepsBehindLeader * kSms / mean_steps;
  const auto lag = static_cast<int>(std::lround(tickets / schedule.tiles));
  const bool is_steady = schedule.tiles > 1 && schedule.heads >= lag * schedule.tiles;
  return {is_steady ? lag : 0};
}

// On an H100 the zigzag spares llama3-8b 60% of its traffic to DRAM, and 8% of its time. Short
// items are 3% faster head by head.
Walk fastest_walk(const Request& request, const BackwardTuning& tuning, int heads_per_item) {
  const Shape& shape = request.shape;
  if (!shape.causal || is_wide(tuning.head_dim)) return Walk::kByHead;
  // An item's wave depends on the batch, and deterministic bits should not.
  if (is_causal_self_attention(request) && has_long_items(shape, heads_per_item) &&
      !request.deterministic) {
    return Walk::kZigzag;
  }
  return ceil_div(shape.q_len, tuning.tile_queries) >= kTilesToWalkBack ? Walk::kBack
                                                                        : Walk::kByHead;
}

Schedule schedule_by_key(const Request& request, int tile_keys, int heads_per_item) {
  const Shape& shape = request.shape;
  if (!is_causal_self_attention(request)) {
    return schedule_within_l2(request, tile_keys, heads_per_item, has_unequal_items(request));
  }
  return schedule_in_waves(shape, shape.batch * shape.heads / heads_per_item,
                           ceil_div(shape.kv_len, tile_keys), 1,
                           has_long_items(shape, heads_per_item) ? 2 : 1);
}

PackingPlan plan_packing(const Request& request, Divider& workspace, const Schedule& by_query,
                         int tile_queries, const Schedule& by_key, int tile_keys,
                         int least_cohort) {
  if (!request.is_packed()) return {};
  const auto table = [&](const Schedule& schedule, bool of_keys) {
    const int row_bytes = of_keys ? bytes_per_query(request) : bytes_per_key(request);
    return PackingPlan::Table{.tiling = {.by_key = of_keys,
                                         .tile_rows = of_keys ? tile_keys : tile_queries,
                                         .slots = schedule.tiles,
                                         .heads = schedule.heads,
                                         .sharing = of_keys ? 1 : request.shape.group(),
                                         .cohort_rows = static_cast<int>(kCohortBytes / row_bytes),
                                         .least_cohort = least_cohort},
                              .slots = workspace.take<Slot>(schedule.tiles)};
  };
  return {.spans = workspace.take<Span>(request.segments),
          .by_query = table(by_query, false),
          .by_key = table(by_key, true)};
}

}  // namespace tilewave::attention
