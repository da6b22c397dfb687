#include "attention/plan/head_split.h"

#include <algorithm>
#include <cmath>

#include "attention/plan/plan.h"
#include "attention/plan/work_order.h"

namespace tilewave::attention {
namespace {

// What it costs an item, in steps, to add dK and dV to float32 sums rather than store them.
constexpr double kStepsToSumKeys = 6;

// For causal self-attention, in steps, fitted on an H100: the fixed cost of an item, and the cost
// of zeroing and rounding one key tile's sums.
constexpr double kStepsToStart = 1.3;
constexpr double kStepsToFinishKeys = 12;

// From this length on, causal self-attention with wide heads is up to 31% faster on an H100 with
// one head to an item. Its items do not read the same queries at the same time, so the way to stay
// in L2 is to have fewer heads in flight.
constexpr int kShortestWideSplit = 1024;

// From this length on, a causal relay is up to 23% slower on an H200 if an item walks more heads.
constexpr int kShortestCappedRelay = 1024;
constexpr int kMostRelayedHeads = 5;

int most_heads_per_item(const Shape& shape, const BackwardTuning& tuning) {
  const bool is_capped =
      tuning.dq_mode == DqMode::kRelayed && shape.causal && shape.q_len >= kShortestCappedRelay;
  return is_capped ? std::min(shape.group(), kMostRelayedHeads) : shape.group();
}

// For estimates: packed sequences as a batch. Long ones have most of the work, so they count as
// twice their mean length.
Request as_batch(Request request) {
  if (!request.is_packed()) return request;
  Shape& shape = request.shape;
  shape.batch = std::max((request.segments - 2) / 2, 1);
  shape.q_len = ceil_div(shape.q_len, shape.batch);
  shape.kv_len = ceil_div(shape.kv_len, shape.batch);
  request.segments = 0;
  return request;
}

// How long after the average SM the last one finishes a cohort, in lengths of its longest item.
// With lengths that fall evenly from 1 to 0, the j-th pair of waves takes 2 - (4j + 2) / waves on
// every SM. The longest item left after the pairs takes 1 - 2 pairs / waves, and the average SM
// works for waves / 2.
double overhang(double items) {
  const double waves = items / kSms;
  const double pairs = std::floor(waves / 2);
  return (2 * pairs) + 1 - (2 * pairs * (pairs + 1) / waves) - (waves / 2);
}

// The time, in steps, of a backward pass of causal self-attention whose dQ is not ordered.
double time_in_waves(const Request& request, const BackwardTuning& tuning, int walked, double mean,
                     double longest) {
  const int group = request.shape.group();
  const Schedule schedule = schedule_by_key(request, tuning.tile_keys, walked);
  const double last_items = 1.0 * std::max(schedule.last_cohort, schedule.cohort) * schedule.tiles;
  const double summing = walked < group ? kStepsToFinishKeys * walked / group : 0;
  const double waves = 1.0 * schedule.heads * schedule.tiles / kSms;
  return (waves * ((walked * mean) + kStepsToStart + summing)) +
         (walked * longest * overhang(last_items));
}

}  // namespace

// As many heads as are allowed, unless that leaves too few items to keep the SMs busy. A group of
// two is never split, as its sums could take more memory than a dK and dV for each query head.
int heads_per_item(const Request& given, const BackwardTuning& tuning) {
  const Request request = as_batch(given);
  const Shape& shape = request.shape;
  const int group = shape.group();
  if (group <= 2) return group;
  const bool goes_in_waves = is_causal_self_attention(given) && tuning.dq_mode == DqMode::kSummed;
  if (goes_in_waves && is_wide(tuning.head_dim) && shape.q_len >= kShortestWideSplit) return 1;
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
    if (goes_in_waves) return time_in_waves(request, tuning, walked, mean, longest);
    const double ending = walked < group ? kStepsToSumKeys : 1;
    return makespan(1.0 * shape.batch * shape.heads / walked * tiles, (walked * mean) + ending,
                    (walked * longest) + ending);
  };
  int best = most_heads_per_item(shape, tuning);
  while (group % best != 0) --best;
  for (int walked = std::min(best - 1, 64); walked >= 1; --walked) {
    if (group % walked == 0 && cost(walked) < cost(best)) best = walked;
  }
  return best;
}

}  // namespace tilewave::attention
