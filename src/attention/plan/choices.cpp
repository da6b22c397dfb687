#include "attention/plan/choices.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <tuple>

#include "attention/plan/tuning.h"
#include "attention/plan/work_order.h"

namespace tilewave::attention {
namespace {

// The time of a forward step with 192 queries, in steps with 128. Measured at head dim 64.
constexpr double kStepOfThreeWarpgroups = 1.3;

// The features that both passes need for a call.
Features features_of(const Request& request) {
  return (request.mask ? kWithMasks : 0) | (request.dropout ? kWithDropout : 0) |
         (request.needs_spans() ? kWithSpans : 0) | (request.softcap ? kWithSoftcap : 0) |
         (request.alibi ? kWithAlibi : 0);
}

// The index of the leanest tuning that has the `needed` features and for which `fits` holds.
template <class Table, class Fits>
int leanest_of(const Table& table, Features needed, Fits fits) {
  auto serving = std::views::filter(
      table, [&](const auto& tuning) { return covers(tuning.features, needed) && fits(tuning); });
  const auto leanest = std::ranges::min_element(serving, {}, [](const auto& tuning) {
    return std::tuple(tuning.head_dim, std::popcount(tuning.features));
  });
  return static_cast<int>(leanest.base() - table.begin());
}

// An estimate, in steps with 128 queries.
double forward_time(const Shape& shape, const ForwardTuning& tuning) {
  const int queries = 64 * tuning.warpgroups;
  const int tiles = ceil_div(shape.q_len, queries);
  const double first = key_tiles_of(shape, 0, queries, tuning.tile_keys).end;
  const double last = key_tiles_of(shape, (tiles - 1) * queries, queries, tuning.tile_keys).end;
  const double step = tuning.warpgroups == 3 ? kStepOfThreeWarpgroups : 1;
  const double items = 1.0 * shape.batch * shape.heads * tiles;
  return step * makespan(items, ((first + last) / 2) + 1, last + 1);
}

// With few heads, two key tiles for each keep more SMs busy than one. That changes the rounding,
// which in a deterministic call must not depend on the batch.
bool is_whole_faster(const Request& request, const BackwardTuning& tuning) {
  const Shape& shape = request.shape;
  const bool has_many_heads = request.deterministic || 2.0 * shape.batch * shape.heads > kSms;
  return shape.kv_len <= (has_many_heads ? tuning.tile_keys : tuning.tile_keys / 2);
}

// The limits for groups are fitted on an H200. Past them a relay is up to 32% slower.
int most_relayed_keys(const Shape& shape, const RelayedKeys& limits) {
  const int group = shape.group();
  if (group <= 2) return shape.causal ? limits.causal : limits.full;
  if (!shape.causal) return std::clamp(4096 / group, 256, 768);
  // Long relays gain with items of three or four heads, into which head_split.cpp cuts most such
  // groups. One that also divides by five is cut into fives, which has not been timed.
  return group >= 4 && (group % 4 == 0 || group % 3 == 0) ? limits.grouped : limits.causal;
}

// A relay spares dQ two trips through memory (zeroing and rounding), but slows each step by 3 to
// 9%. Its key tiles also start one after another, so it takes many to keep the SMs busy.
bool is_relay_faster(const Shape& shape, const BackwardTuning& tuning) {
  const int keys = shape.key_limit(shape.q_len - 1);
  const int tiles = ceil_div(keys, tuning.tile_keys);
  if (tiles > 1 && 1.0 * shape.batch * shape.heads * tiles < 4 * kSms) return false;
  // With fewer key tiles than SMs over all KV heads, a long relay is up to 25% slower on an H200.
  if (keys >= 1024 && 1.0 * shape.batch * shape.kv_heads * tiles < kSms) return false;
  return keys <= most_relayed_keys(shape, tuning.relayed_keys);
}

}  // namespace

// Among equally lean tunings, the one with the least estimated time.
int choose_forward_tuning(const Request& request) {
  const Shape& shape = request.shape;
  // The backward pass finds the sinks in `lse`, so only the forward pass asks for them.
  const Features needed = features_of(request) | (request.sinks ? kWithSpans : 0);
  int best = leanest_of(kForwardTunings, needed, [&](const ForwardTuning& tuning) {
    return tuning.head_dim >= shape.head_dim && tuning.value_dim >= shape.value_dim &&
           (request.softcap || !tuning.always_caps());
  });
  for (int index = best + 1; index < std::ssize(kForwardTunings); ++index) {
    const ForwardTuning& chosen = kForwardTunings.at(best);
    const ForwardTuning& other = kForwardTunings.at(index);
    if (other.head_dim != chosen.head_dim || other.features != chosen.features) continue;
    if (forward_time(shape, other) < forward_time(shape, chosen)) best = index;
  }
  return best;
}

// The leanest tuning that sums dQ, unless one of its head dim is faster without zeroed sums.
int choose_backward_tuning(const Request& request) {
  const Shape& shape = request.shape;
  const Features needed = features_of(request) | (request.deterministic ? kWithDeterminism : 0);
  const int summed = leanest_of(kBackwardTunings, needed, [&](const BackwardTuning& tuning) {
    return tuning.head_dim >= shape.head_dim && tuning.value_dim >= shape.value_dim &&
           tuning.dq_mode == DqMode::kSummed;
  });
  const int head_dim = kBackwardTunings.at(summed).head_dim;
  for (int index = 0; index < std::ssize(kBackwardTunings); ++index) {
    const BackwardTuning& tuning = kBackwardTunings.at(index);
    if (tuning.head_dim != head_dim || !covers(tuning.features, needed)) continue;
    if (tuning.dq_mode == DqMode::kWhole && is_whole_faster(request, tuning)) return index;
    if (tuning.dq_mode != DqMode::kRelayed) continue;
    if (request.deterministic || is_relay_faster(shape, tuning)) return index;
  }
  return summed;
}

}  // namespace tilewave::attention
