#include "attention/choices.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <utility>

#include "runtime/dtype.h"

namespace tilewave::attention {
namespace {

// How much of the 50 MB of L2 a cohort's streamed tiles may take.
constexpr std::int64_t kCohortBytes = std::int64_t{32} << 20;

// The time of a forward step with 192 queries, in steps with 128. Measured at head dim 64.
constexpr double kStepOfThreeWarpgroups = 1.3;

// What adding grad_k and grad_v to sums, rather than storing them, costs an item, in steps.
constexpr double kStepsToSumKeys = 6;

// A closer fit for long causal calls, on an H100: what each item costs beyond its steps, and what a
// tile of keys costs whose sums are zeroed and rounded.
constexpr double kStepsToStart = 1.3;
constexpr double kStepsToFinishKeys = 9;

// When the last SM ends. Unequal items go longest first, which evens the SMs out.
double makespan(double items, double mean, double longest) {
  if (mean == longest) return std::ceil(items / kSms) * mean;
  return std::max(items / kSms * mean, longest);
}

bool fits(const ForwardTuning& tuning, const Shape& shape) {
  return tuning.head_dim >= shape.head_dim && tuning.value_dim >= shape.value_dim;
}
// The rows that zero no sums have further conditions, which backward_row() checks.
bool fits(const BackwardTuning& tuning, const Shape& shape) {
  return tuning.head_dim >= shape.widest_dim() && tuning.grad_q == GradQ::kSummed;
}

// The first row that can serve a call. Tables are sorted, so it is the leanest.
template <class Table>
int first_row_for(const Table& table, const Shape& shape, Features features, Extras extras) {
  const auto row = std::ranges::find_if(table, [&](const auto& tuning) {
    return fits(tuning, shape) && tuning.features >= features && tuning.extras >= extras;
  });
  return static_cast<int>(row - table.begin());
}

Features features_of(const Request& request, bool ordered) {
  if (request.dropout) return Features::kDropout;
  if (request.mask) return Features::kMasks;
  return ordered ? Features::kDeterminism : Features::kPlain;
}

// The backward pass finds the sinks in `lse`, so only the forward asks for them.
Extras extras_of(const Request& request, bool with_sinks) {
  if (request.softcap) return Extras::kSoftcap;
  return request.needs_spans() || (with_sinks && request.sinks) ? Extras::kSpans : Extras::kNone;
}

// Of that row and its alternatives, the one with the least estimated time.
int forward_tuning(const Shape& shape, Features features, Extras extras) {
  const int first_row = first_row_for(kForwardTunings, shape, features, extras);
  const ForwardTuning& leanest = kForwardTunings.at(first_row);
  if (extras != Extras::kNone) return first_row;
  int best = first_row;
  double best_cost = INFINITY;
  for (int row = first_row; row < std::ssize(kForwardTunings); ++row) {
    const ForwardTuning& tuning = kForwardTunings.at(row);
    if (tuning.head_dim != leanest.head_dim || tuning.features != leanest.features) break;
    const int queries = 64 * tuning.warpgroups;
    const int tiles = ceil_div(shape.q_len, queries);
    const double first = key_tiles_of(shape, 0, queries, tuning.tile_keys).end;
    const double last = key_tiles_of(shape, (tiles - 1) * queries, queries, tuning.tile_keys).end;
    const double step = tuning.warpgroups == 3 ? kStepOfThreeWarpgroups : 1;
    const double items = 1.0 * shape.batch * shape.heads * tiles;
    const double cost = step * makespan(items, ((first + last) / 2) + 1, last + 1);
    if (cost < best_cost) std::tie(best, best_cost) = std::pair(row, cost);
  }
  return best;
}

// With few heads, two tiles to each keep more SMs busy.
bool is_whole_faster(const Shape& shape, const BackwardTuning& tuning) {
  const bool has_many_heads = 2.0 * shape.batch * shape.heads > kSms;
  return shape.kv_len <= (has_many_heads ? tuning.tile_keys : tuning.tile_keys / 2);
}

// A relay spares each query two trips through memory, and costs each step 3 to 9%. Its key tiles
// also start one after another, which only many of them make up for.
bool is_relay_faster(const Shape& shape, const BackwardTuning& tuning) {
  const int keys = shape.key_limit(shape.q_len - 1);
  const int tiles = ceil_div(keys, tuning.tile_keys);
  if (tiles > 1 && 1.0 * shape.batch * shape.heads * tiles < 4 * kSms) return false;
  const auto [full, causal, grouped] = tuning.relayed_keys;
  if (!shape.causal) return keys <= full;
  return keys <= (shape.group() >= 4 ? grouped : causal);
}

// Heads that share their streamed tiles come in runs of `sharing`, which a cohort keeps together.
// While all items are equally long and none waits for another, nothing is gained by mixing heads.
Schedule schedule_of(int heads, int tiles, bool mix_heads, int sharing,
                     std::int64_t streamed_bytes) {
  const std::int64_t runs = std::max<std::int64_t>(kCohortBytes / streamed_bytes, 1);
  const auto cohort = static_cast<int>(std::min<std::int64_t>(runs * sharing, heads));
  return {.heads = heads, .tiles = tiles, .cohort = mix_heads ? cohort : 1};
}

// Cohorts of about so many `waves`, for items whose lengths fall evenly with their rank. In the
// second of two waves the shortest items follow the longest, so the last cohort has two, and all
// SMs end together. With few tiles to a head, few items share what they stream, and L2 comes first:
// on an H100, larger cohorts then cost up to a quarter of the speed.
Schedule schedule_in_waves(const Shape& shape, int heads, int tiles, int sharing, int waves) {
  const bool has_few_tiles = tiles < 24;
  const double runs = (1.0 * waves * kSms / tiles / sharing) + (has_few_tiles ? 0 : 0.5);
  const int cohort = std::min(std::max(static_cast<int>(runs), 1) * sharing, heads);
  if (is_wide(shape.widest_dim()) && tiles <= 8) return {heads, tiles, cohort};
  int last = has_few_tiles ? 0 : heads % cohort;
  while (last < heads && 1.0 * last * tiles < 1.7 * kSms) last += std::min(cohort, heads - last);
  return {.heads = heads, .tiles = tiles, .cohort = cohort, .last_cohort = last};
}

bool is_triangle(const Request& request) {
  return request.shape.causal && !request.mask && !request.is_packed();
}

// Such items of the backward pass stream more than L2 holds, so they have to keep in step.
bool has_long_items(const Shape& shape, int heads_per_item) {
  return std::int64_t{shape.q_len} * heads_per_item >= 4096;
}

// The share of its longest item by which the last of a cohort's SMs ends after their mean.
double overhang(double items) {
  const double waves = items / kSms;
  const double pairs = std::floor(waves / 2);
  return (2 * pairs) + 1 - (2 * pairs * (pairs + 1) / waves) - (waves / 2);
}

bool has_unequal_items(const Request& request) {
  return request.shape.causal || request.mask || request.needs_spans();
}

// What an item streams, for each row of the other side.
int bytes_per_key(const Request& request) {
  return element_bytes(request.dtype) * (request.shape.head_dim + request.shape.value_dim);
}
// q, grad_out and the fp32 sums of grad_q, of the one query head that an item is at.
int bytes_per_query(const Request& request) { return 8 * request.shape.widest_dim(); }

int most_tiles(const Request& request, int length, int tile_rows) {
  return request.is_packed() ? Tiling::most_slots(length, request.pieces, tile_rows)
                             : ceil_div(length, tile_rows);
}

Schedule schedule_within_l2(const Request& request, int tile_keys, int heads_per_item,
                            bool mix_heads) {
  const Shape& shape = request.shape;
  const std::int64_t streamed_bytes = std::int64_t{bytes_per_query(request)} * shape.q_len;
  return schedule_of(shape.batch * shape.heads / heads_per_item,
                     most_tiles(request, shape.kv_len, tile_keys), mix_heads, 1, streamed_bytes);
}

// For estimates: packed sequences as a batch. Long ones have most of the work, so they count as
// twice their mean length.
Request as_batch(Request request) {
  if (!request.is_packed()) return request;
  Shape& shape = request.shape;
  shape.batch = std::max((request.pieces - 2) / 2, 1);
  shape.q_len = ceil_div(shape.q_len, shape.batch);
  shape.kv_len = ceil_div(shape.kv_len, shape.batch);
  request.pieces = 0;
  return request;
}

}  // namespace

int forward_row(const Request& request) {
  return forward_tuning(request.shape, features_of(request, false), extras_of(request, true));
}

// The rows that do without zeroed sums follow the plain one, and are deterministic.
int backward_row(const Request& request) {
  const Shape& shape = request.shape;
  const Extras extras = extras_of(request, false);
  const int leanest = first_row_for(kBackwardTunings, shape, features_of(request, false), extras);
  if (kBackwardTunings.at(leanest).features == Features::kPlain && extras == Extras::kNone) {
    for (int row = leanest + 1; kBackwardTunings.at(row).grad_q != GradQ::kSummed; ++row) {
      const BackwardTuning& tuning = kBackwardTunings.at(row);
      if (tuning.grad_q == GradQ::kWhole && is_whole_faster(shape, tuning)) return row;
      if (tuning.grad_q != GradQ::kRelayed) continue;
      if (request.deterministic || is_relay_faster(shape, tuning)) return row;
    }
  }
  return first_row_for(kBackwardTunings, shape, features_of(request, request.deterministic),
                       extras);
}

Schedule schedule_by_query(const Request& request, int tile_queries) {
  const Shape& shape = request.shape;
  const int heads = shape.batch * shape.heads;
  const int tiles = most_tiles(request, shape.q_len, tile_queries);
  // On an H100, twice the waves are 4 to 10% slower at up to 512 tokens, as k and v leave L2.
  if (is_triangle(request)) return schedule_in_waves(shape, heads, tiles, shape.group(), 1);
  const std::int64_t kv_bytes =
      std::int64_t{bytes_per_key(request)} * shape.key_limit(shape.q_len - 1);
  return schedule_of(heads, tiles, has_unequal_items(request), shape.group(), kv_bytes);
}

// Items of one head that take turns run a step or two apart, and idle that long for each one that
// they start behind, so short items want many heads in flight. But each head in flight streams its
// sums through DRAM. On an H100, deterministic d256-full-4k keeps 86% of the usual speed with 8
// heads and 65% with 32; nanogpt-2k keeps 52% and 79%.
Schedule ordered_schedule(const Request& request, const BackwardTuning& tuning,
                          int heads_per_item) {
  Schedule schedule =
      schedule_within_l2(request, tuning.tile_keys, heads_per_item, /*mix_heads=*/true);
  const int steps = ceil_div(request.shape.q_len, tuning.tile_queries);
  const int least = steps < 32 ? 32 : (has_unequal_items(request) ? 16 : 8);
  const int wanted = std::min(std::max(schedule.cohort, least), schedule.heads);
  // The nearby size whose remainder is fullest, since a small one runs few items at a time.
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
  if (is_triangle(request) && has_long_items(shape, heads_per_item)) return Walk::kZigzag;
  return ceil_div(shape.q_len, tuning.tile_queries) >= 128 ? Walk::kBack : Walk::kByHead;
}

Schedule schedule_by_key(const Request& request, int tile_keys, int heads_per_item) {
  const Shape& shape = request.shape;
  if (!is_triangle(request)) {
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
  return {.spans = workspace.take<Span>(request.pieces),
          .by_query = table(by_query, false),
          .by_key = table(by_key, true)};
}

// A whole group, unless that leaves too few items to keep the SMs busy. A group of two is never
// split, as its sums could take more memory than a gradient for each query head would.
int heads_per_item(const Request& given, const BackwardTuning& tuning) {
  const Request request = as_batch(given);
  const Shape& shape = request.shape;
  const int group = shape.group();
  if (group <= 2) return group;
  const int tiles = ceil_div(shape.kv_len, tuning.tile_keys);
  const auto steps = [&](int tile) -> double {
    const auto count = [&](const auto& seen) {
      return query_tiles_of(seen, tile * tuning.tile_keys, tuning.tile_keys, tuning.tile_queries)
          .size();
    };
    return request.needs_spans() ? count(request.whole()) : count(shape);
  };
  const double ends = (steps(0) + steps(tiles - 1)) / 2;
  const double mean = request.needs_spans() ? (ends + (2 * steps(tiles / 2))) / 3 : ends;
  const double longest = std::max({steps(0), steps(tiles / 2), steps(tiles - 1)});
  const auto cost = [&](int walked) {
    const double items = 1.0 * shape.batch * shape.heads / walked * tiles;
    if (!is_triangle(given) || tuning.grad_q != GradQ::kSummed) {
      const double ending = walked < group ? kStepsToSumKeys : 1;
      return makespan(items, (walked * mean) + ending, (walked * longest) + ending);
    }
    const Schedule schedule = schedule_by_key(given, tuning.tile_keys, walked);
    const double last_items = 1.0 * std::max(schedule.last_cohort, schedule.cohort) * tiles;
    const double summing = walked < group ? kStepsToFinishKeys * walked / group : 0;
    return (items / kSms * ((walked * mean) + kStepsToStart + summing)) +
           (walked * longest * overhang(last_items));
  };
  int best = group;
  for (int walked = std::min(group / 2, 64); walked >= 1; --walked) {
    if (group % walked == 0 && cost(walked) < cost(best)) best = walked;
  }
  return best;
}

}  // namespace tilewave::attention
