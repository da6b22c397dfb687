// The tuning tables, and the choice of a row.
#include "attention/plan/tuning.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "attention/plan/plan.h"
#include "plan/requests.h"

namespace tilewave::attention {
namespace {

using test::for_each_plan;

// Less is leaner.
auto weight(const ForwardTuning& row) {
  return std::tuple(row.head_dim, row.extras, row.features, row.value_dim);
}
// The rows that zero no sums are alternatives to the plain one.
auto weight(const BackwardTuning& row) {
  return std::tuple(row.head_dim, row.extras,
                    row.grad_q == GradQ::kSummed ? row.features : Features::kPlain);
}
int weight(const DecodeTuning& row) { return row.head_dim; }

bool has_features(Features features, const Request& request) {
  return (!request.mask || features >= Features::kMasks) &&
         (!request.dropout || features >= Features::kDropout);
}

bool has_extras(Extras extras, const Request& request) {
  return (!request.needs_spans() || extras >= Extras::kSpans) &&
         (!request.softcap || extras >= Extras::kSoftcap);
}

// Only the forward pass needs a kernel for sinks.
bool serves(const ForwardTuning& row, const Request& request) {
  return row.head_dim >= request.shape.head_dim && row.value_dim >= request.shape.value_dim &&
         has_features(row.features, request) && has_extras(row.extras, request) &&
         (!request.sinks || row.extras >= Extras::kSpans);
}
bool serves(const BackwardTuning& row, const Request& request) {
  if (row.grad_q == GradQ::kWhole && request.shape.kv_len > row.tile_keys) return false;
  return row.head_dim >= request.shape.head_dim && row.head_dim >= request.shape.value_dim &&
         has_features(row.features, request) && has_extras(row.extras, request) &&
         (!request.deterministic || row.features >= Features::kDeterminism);
}
bool serves(const DecodeTuning& row, const Request& request) {
  return row.head_dim >= request.shape.head_dim && row.head_dim >= request.shape.value_dim &&
         !request.dropout && !request.shape.causal && !request.is_packed();
}

template <class Table>
bool is_sorted(const Table& table) {
  return std::ranges::is_sorted(table, {}, [](const auto& row) { return weight(row); });
}

TEST(Tuning, TablesAreSorted) {
  EXPECT_TRUE(is_sorted(kForwardTunings));
  EXPECT_TRUE(is_sorted(kDecodeTunings));
  EXPECT_TRUE(is_sorted(kBackwardTunings));
}

TEST(Tuning, ForwardAlternativesServeTheSameCalls) {
  for (const ForwardTuning& a : kForwardTunings) {
    for (const ForwardTuning& b : kForwardTunings) {
      if (a.head_dim != b.head_dim || a.features != b.features || a.extras != b.extras) continue;
      EXPECT_EQ(a.value_dim, b.value_dim) << a.head_dim;
    }
  }
}

TEST(Tuning, MaskedTilesAreOneOrTwoWholeBlocksEachWay) {
  const auto is_whole = [](int side) { return side == kBlockSide || side == 2 * kBlockSide; };
  for (const ForwardTuning& row : kForwardTunings) {
    if (row.features < Features::kMasks) continue;
    EXPECT_TRUE(is_whole(64 * row.warpgroups) && is_whole(row.tile_keys)) << row.head_dim;
  }
  for (const BackwardTuning& row : kBackwardTunings) {
    if (row.features < Features::kMasks) continue;
    EXPECT_TRUE(is_whole(row.tile_queries) && is_whole(row.tile_keys)) << row.head_dim;
  }
  EXPECT_TRUE(is_whole(Float32Plan::kOwnRows) && is_whole(Float32Plan::kStreamedRows));
  // A decoding tile has a single class.
  EXPECT_EQ(DecodePlan::kRows, kBlockSide);
  EXPECT_EQ(DecodePlan::kKeys, kBlockSide);
}

template <class Plan, class Planner, class Table>
void expect_leanest_rows_and_all_used(Planner planner, const Table& table) {
  std::set<int> used;
  for_each_plan<Plan>(planner, [&](const Request& request, const Plan& plan) {
    const auto& chosen = table.at(plan.tuning);
    EXPECT_TRUE(serves(chosen, request)) << "row " << plan.tuning;
    for (const auto& row : table) {
      EXPECT_FALSE(serves(row, request) && weight(row) < weight(chosen)) << "row " << plan.tuning;
    }
    used.insert(plan.tuning);
  });
  EXPECT_EQ(used.size(), table.size()) << testing::PrintToString(used);
}

TEST(Tuning, ForwardTakesTheLeanestRowAndNeedsEach) {
  expect_leanest_rows_and_all_used<ForwardPlan>(plan_forward, kForwardTunings);
}

TEST(Tuning, DecodeTakesTheLeanestRowAndNeedsEach) {
  expect_leanest_rows_and_all_used<DecodePlan>(plan_forward, kDecodeTunings);
}

TEST(Tuning, BackwardTakesTheLeanestRowAndNeedsEach) {
  expect_leanest_rows_and_all_used<BackwardPlan>(plan_backward, kBackwardTunings);
}

// The kernel is chosen by the call's dims, and has only its own rows.
TEST(Tuning, BackwardRowBelongsToTheKernelThatIsLaunched) {
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    EXPECT_EQ(is_wide(kBackwardTunings.at(plan.tuning).head_dim),
              is_wide(request.shape.widest_dim()));
  });
}

}  // namespace
}  // namespace tilewave::attention
