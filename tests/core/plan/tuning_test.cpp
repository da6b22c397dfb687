// The tuning tables, and the choice among them.
#include "attention/plan/tuning.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>

#include "attention/plan/plan.h"
#include "plan/requests.h"

namespace tilewave::attention {
namespace {

using test::for_each_plan;

// Less is leaner.
auto weight(const ForwardTuning& tuning) {
  return std::tuple(tuning.head_dim, std::popcount(tuning.features), tuning.value_dim);
}
// The tunings that zero no sums are alternatives to the plain one.
auto weight(const BackwardTuning& tuning) {
  return std::tuple(tuning.head_dim,
                    tuning.dq_mode == DqMode::kSummed ? std::popcount(tuning.features) : 0);
}
int weight(const DecodeTuning& tuning) { return tuning.head_dim; }

bool has_features(Features features, const Request& request) {
  return (!request.mask || covers(features, kWithMasks)) &&
         (!request.dropout || covers(features, kWithDropout)) &&
         (!request.needs_spans() || covers(features, kWithSpans)) &&
         (!request.softcap || covers(features, kWithSoftcap));
}

// Only the forward pass needs a kernel for sinks.
bool serves(const ForwardTuning& tuning, const Request& request) {
  return tuning.head_dim >= request.shape.head_dim && tuning.value_dim >= request.shape.value_dim &&
         has_features(tuning.features, request) && (request.softcap || !tuning.always_caps()) &&
         (!request.sinks || covers(tuning.features, kWithSpans));
}
bool serves(const BackwardTuning& tuning, const Request& request) {
  if (tuning.dq_mode == DqMode::kWhole && request.shape.kv_len > tuning.tile_keys) return false;
  return tuning.head_dim >= request.shape.head_dim && tuning.value_dim >= request.shape.value_dim &&
         has_features(tuning.features, request) &&
         (!request.deterministic || covers(tuning.features, kWithDeterminism));
}
bool serves(const DecodeTuning& tuning, const Request& request) {
  return tuning.head_dim >= request.shape.head_dim && tuning.head_dim >= request.shape.value_dim &&
         !request.dropout && !request.shape.causal && !request.is_packed();
}

TEST(Tuning, TablesAreSortedByHeadDim) {
  EXPECT_TRUE(std::ranges::is_sorted(kForwardTunings, {}, &ForwardTuning::head_dim));
  EXPECT_TRUE(std::ranges::is_sorted(kDecodeTunings, {}, &DecodeTuning::head_dim));
  EXPECT_TRUE(std::ranges::is_sorted(kBackwardTunings, {}, &BackwardTuning::head_dim));
}

TEST(Tuning, ForwardAlternativesServeTheSameCalls) {
  for (const ForwardTuning& a : kForwardTunings) {
    for (const ForwardTuning& b : kForwardTunings) {
      if (a.head_dim != b.head_dim || a.features != b.features) continue;
      EXPECT_EQ(a.value_dim, b.value_dim) << a.head_dim;
    }
  }
}

TEST(Tuning, MaskedTilesAreOneOrTwoWholeBlocksEachWay) {
  const auto is_whole = [](int side) { return side == kBlockSide || side == 2 * kBlockSide; };
  for (const ForwardTuning& tuning : kForwardTunings) {
    if (!covers(tuning.features, kWithMasks)) continue;
    EXPECT_TRUE(is_whole(64 * tuning.warpgroups) && is_whole(tuning.tile_keys)) << tuning.head_dim;
  }
  for (const BackwardTuning& tuning : kBackwardTunings) {
    if (!covers(tuning.features, kWithMasks)) continue;
    EXPECT_TRUE(is_whole(tuning.tile_queries) && is_whole(tuning.tile_keys)) << tuning.head_dim;
  }
  EXPECT_TRUE(is_whole(Float32Plan::kOwnRows) && is_whole(Float32Plan::kStreamedRows));
  // A decoding tile has a single class.
  EXPECT_EQ(DecodePlan::kRows, kBlockSide);
  EXPECT_EQ(DecodePlan::kKeys, kBlockSide);
}

template <class Plan, class Planner, class Table>
void expect_leanest_and_all_used(Planner planner, const Table& table) {
  std::set<int> used;
  for_each_plan<Plan>(planner, [&](const Request& request, const Plan& plan) {
    const auto& chosen = table.at(plan.tuning);
    EXPECT_TRUE(serves(chosen, request)) << "tuning " << plan.tuning;
    for (const auto& tuning : table) {
      EXPECT_FALSE(serves(tuning, request) && weight(tuning) < weight(chosen))
          << "tuning " << plan.tuning;
    }
    used.insert(plan.tuning);
  });
  EXPECT_EQ(used.size(), table.size()) << testing::PrintToString(used);
}

TEST(Tuning, ForwardTakesTheLeanestAndNeedsEach) {
  expect_leanest_and_all_used<ForwardPlan>(plan_forward, kForwardTunings);
}

TEST(Tuning, DecodeTakesTheLeanestAndNeedsEach) {
  expect_leanest_and_all_used<DecodePlan>(plan_forward, kDecodeTunings);
}

TEST(Tuning, BackwardTakesTheLeanestAndNeedsEach) {
  expect_leanest_and_all_used<BackwardPlan>(plan_backward, kBackwardTunings);
}

// The kernel is chosen by the call's dims, and has only its own tunings.
TEST(Tuning, BackwardTuningBelongsToTheKernelThatIsLaunched) {
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    EXPECT_EQ(is_wide(kBackwardTunings.at(plan.tuning).head_dim),
              is_wide(request.shape.widest_dim()));
  });
}

}  // namespace
}  // namespace tilewave::attention
