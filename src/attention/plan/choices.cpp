#include "attention/plan/choices.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "attention/plan/tuning.h"
#include "attention/plan/work_order.h"

namespace tilewave::attention {
namespace {

// The time of a forward step with 192 queries, in steps with 128. Measured at head dim 64.
constexpr double kStepOfThreeWarpgroups = 1.3;

bool fits(const ForwardTuning& tuning, const Shape& shape) {
  return tuning.head_dim >= shape.head_dim && tuning.value_dim >= shape.value_dim;
}
// The rows that zero no sums have further conditions, which choose_backward_tuning() checks.
bool fits(const BackwardTuning& tuning, const Shape& shape) {
  return tuning.head_dim >= shape.widest_dim() && tuning.dq_mode == DqMode::kSummed;
}

// The first row that can serve a call. Tables are sorted, so it is the leanest.
template <class Table>
int first_tuning_for(const Table& table, const Shape& shape, Features features, Extras extras) {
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
  const int first_row = first_tuning_for(kForwardTunings, shape, features, extras);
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

// With few heads, two tiles to each keep more SMs busy. That changes the rounding, which in a
// deterministic call must not depend on the batch.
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

// A relay spares each query two trips through memory, and costs each step 3 to 9%. Its key tiles
// also start one after another, which only many of them make up for.
bool is_relay_faster(const Shape& shape, const BackwardTuning& tuning) {
  const int keys = shape.key_limit(shape.q_len - 1);
  const int tiles = ceil_div(keys, tuning.tile_keys);
  if (tiles > 1 && 1.0 * shape.batch * shape.heads * tiles < 4 * kSms) return false;
  // With less than a wave of them for the key heads, a long relay is up to 25% slower on an H200.
  if (keys >= 1024 && 1.0 * shape.batch * shape.kv_heads * tiles < kSms) return false;
  return keys <= most_relayed_keys(shape, tuning.relayed_keys);
}

}  // namespace

int choose_forward_tuning(const Request& request) {
  return forward_tuning(request.shape, features_of(request, false), extras_of(request, true));
}

// The rows that do without zeroed sums follow the plain one, and are deterministic.
int choose_backward_tuning(const Request& request) {
  const Shape& shape = request.shape;
  const Extras extras = extras_of(request, false);
  const int leanest =
      first_tuning_for(kBackwardTunings, shape, features_of(request, false), extras);
  if (kBackwardTunings.at(leanest).features == Features::kPlain && extras == Extras::kNone) {
    for (int row = leanest + 1; kBackwardTunings.at(row).dq_mode != DqMode::kSummed; ++row) {
      const BackwardTuning& tuning = kBackwardTunings.at(row);
      if (tuning.dq_mode == DqMode::kWhole && is_whole_faster(request, tuning)) return row;
      if (tuning.dq_mode != DqMode::kRelayed) continue;
      if (request.deterministic || is_relay_faster(shape, tuning)) return row;
    }
  }
  return first_tuning_for(kBackwardTunings, shape, features_of(request, request.deterministic),
                          extras);
}

}  // namespace tilewave::attention
