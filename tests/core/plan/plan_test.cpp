// That every plan covers its call's work once, whichever tuning it chooses.
#include "attention/plan/plan.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <variant>
#include <vector>

#include "attention/plan/tuning.h"
#include "plan/requests.h"

namespace tilewave::attention {
namespace {

using test::for_each_plan;

void expect_covers(const Request& request, const Schedule& schedule, int heads, int length,
                   int tile) {
  EXPECT_EQ(schedule.heads, heads);
  EXPECT_EQ(schedule.tiles, request.is_packed() ? Tiling::most_slots(length, request.segments, tile)
                                                : ceil_div(length, tile));
  EXPECT_GE(schedule.cohort, 1);
  EXPECT_LE(schedule.cohort, schedule.heads);
  EXPECT_GE(schedule.last_cohort, 0);
  EXPECT_LE(schedule.last_cohort, request.is_packed() ? 0 : schedule.heads);
}

// Kernels find a ticket's slot by their schedule, so the table has to be made for that.
void expect_table_for(const Schedule& schedule, const Tiling& tiling, bool by_key, int tile) {
  EXPECT_EQ(tiling.by_key, by_key);
  EXPECT_EQ(tiling.tile_rows, tile);
  EXPECT_EQ(tiling.slots, schedule.tiles);
  EXPECT_EQ(tiling.heads, schedule.heads);
  ASSERT_GE(tiling.sharing, 1);
  EXPECT_EQ(tiling.heads % tiling.sharing, 0);
}

TEST(Plan, Float32AndNothingElseTakesItsPath) {
  for (const Request& request : test::random_requests()) {
    const bool is_float32 = request.dtype == DType::kFloat32;
    ASSERT_EQ(std::holds_alternative<Float32Plan>(plan_forward(request)), is_float32)
        << test::text(request);
    ASSERT_EQ(std::holds_alternative<Float32Plan>(plan_backward(request)), is_float32)
        << test::text(request);
  }
}

TEST(Plan, ForwardCoversEveryQueryOfEveryHead) {
  for_each_plan<ForwardPlan>(plan_forward, [](const Request& request, const ForwardPlan& plan) {
    const Shape& shape = request.shape;
    expect_covers(request, plan.schedule, shape.batch * shape.heads, shape.q_len,
                  64 * kForwardTunings.at(plan.tuning).warpgroups);
  });
}

TEST(Plan, DecodeCoversEveryQueryOfHeadsThatShareKeysAndMask) {
  for_each_plan<DecodePlan>(plan_forward, [](const Request& request, const DecodePlan& plan) {
    const Shape& shape = request.shape;
    EXPECT_LE(shape.q_len, kBlockSide);  // The kernel looks at the mask's first row of blocks only.
    EXPECT_EQ(shape.group() % plan.packed_heads, 0);
    EXPECT_TRUE(plan.packed_heads == 1 || !request.mask || request.mask->heads == 1);
    EXPECT_GE(plan.row_tiles * DecodePlan::kRows, plan.packed_heads * shape.q_len);
    EXPECT_LT((plan.row_tiles - 1) * DecodePlan::kRows, plan.packed_heads * shape.q_len);
  });
}

TEST(Plan, DecodeSplitsHaveEverySeenKeyTileOnceAndNoneIsEmpty) {
  int most_splits = 0;
  for_each_plan<DecodePlan>(plan_forward, [&](const Request& request, const DecodePlan& plan) {
    std::vector<int> tiles_by_split(plan.splits);
    const Span span = request.whole();
    EXPECT_EQ(plan.keys.begin, span.first_key(0) / DecodePlan::kKeys);
    EXPECT_EQ(plan.keys.end, ceil_div(span.key_limit(request.shape.q_len - 1), DecodePlan::kKeys));
    for (int tile = 0; tile < plan.keys.size(); ++tile) {
      const int split = tile / plan.tiles_per_split;
      ASSERT_LT(split, plan.splits);
      ++tiles_by_split[split];
    }
    EXPECT_EQ(std::ranges::count(tiles_by_split, 0), 0);
    most_splits = std::max(most_splits, plan.splits);
  });
  EXPECT_GT(most_splits, 100);
}

TEST(Plan, OrderedItemsHaveNoSmallCohort) {
  for (const int length : {1024, 16384}) {
    for (int heads = 1; heads <= 500; ++heads) {
      Request request{.deterministic = true};
      request.shape.batch = 1;
      request.shape.heads = request.shape.kv_heads = heads;
      request.shape.q_len = request.shape.kv_len = length;
      request.shape.head_dim = request.shape.value_dim = 128;
      const int cohort = std::get<BackwardPlan>(plan_backward(request)).schedule.cohort;
      const int first = heads % cohort == 0 ? cohort : heads % cohort;
      ASSERT_GE(first, std::min(heads, 4)) << heads << " heads, in cohorts of " << cohort;
    }
  }
}

TEST(Plan, BackwardCoversEveryKeyOfEveryHead) {
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    const Shape& shape = request.shape;
    ASSERT_EQ(shape.group() % plan.heads_per_item, 0);
    expect_covers(request, plan.schedule, shape.batch * shape.heads / plan.heads_per_item,
                  shape.kv_len, kBackwardTunings.at(plan.tuning).tile_keys);
  });
}

TEST(Plan, DeterministicBackwardKeepsGroupsWholeAndOrdersThreeOrMoreTiles) {
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    EXPECT_TRUE(!request.deterministic || plan.heads_per_item == request.shape.group());
    const BackwardTuning& tuning = kBackwardTunings.at(plan.tuning);
    const int tiles = ceil_div(request.shape.kv_len, tuning.tile_keys);
    const bool relays = tuning.dq_mode == DqMode::kRelayed;
    EXPECT_EQ(plan.semaphores.bytes > 0, relays || (request.deterministic && tiles > 2));
    EXPECT_TRUE(relays || plan.stagger.lag == 0);
  });
}

TEST(Plan, OrderedItemsAllWalkBack) {
  for_each_plan<BackwardPlan>(plan_backward,
                              [](const Request& /*request*/, const BackwardPlan& plan) {
                                EXPECT_TRUE(plan.semaphores.bytes == 0 || plan.walk == Walk::kBack);
                              });
}

TEST(Plan, OnlyLongCausalSelfAttentionZigzagsAndNeverIfDeterministic) {
  const auto walk_of = [](const Shape& shape, bool deterministic) {
    const Request request{.shape = shape, .deterministic = deterministic};
    return std::get<BackwardPlan>(plan_backward(request)).walk;
  };
  EXPECT_EQ(walk_of({1, 32, 8, 8192, 8192, 128, 128, true}, false), Walk::kZigzag);
  EXPECT_NE(walk_of({1, 32, 8, 8192, 8192, 128, 128, false}, false), Walk::kZigzag);
  EXPECT_NE(walk_of({1, 32, 32, 1024, 1024, 128, 128, true}, false), Walk::kZigzag);
  // Its two key tiles add to dQ in any order, and each walks 8,192 queries.
  EXPECT_NE(walk_of({1, 32, 1, 256, 256, 96, 96, true}, true), Walk::kZigzag);
}

TEST(Plan, ALongRelayOfGroupedHeadsGoesInTwoWaves) {
  for (const int length : {8192, 16384, 32768}) {
    const Request request{.shape = {1, 32, 8, length, length, 128, 128, true},
                          .deterministic = true};
    const Schedule schedule = std::get<BackwardPlan>(plan_backward(request)).schedule;
    EXPECT_NEAR(1.0 * schedule.cohort * schedule.tiles / kSms, 2, 0.25) << length;
  }
}

TEST(Plan, LongCausalSelfAttentionOfWideHeadsSplitsAllButPairs) {
  const auto heads_per_item_of = [](int group) {
    const Request request{.shape = {8, 4 * group, 4, 4096, 4096, 256, 256, true}};
    return std::get<BackwardPlan>(plan_backward(request)).heads_per_item;
  };
  EXPECT_EQ(heads_per_item_of(2), 2);
  EXPECT_EQ(heads_per_item_of(3), 1);
  EXPECT_EQ(heads_per_item_of(8), 1);
}

TEST(Plan, ACausalRelayWalksFewHeadsAtATimeUnlessDeterministic) {
  const auto heads_per_item_of = [](int group, bool deterministic) {
    const Request request{.shape = {16, 8 * group, 8, 2048, 2048, 128, 128, true},
                          .deterministic = deterministic};
    const auto plan = std::get<BackwardPlan>(plan_backward(request));
    EXPECT_EQ(kBackwardTunings.at(plan.tuning).dq_mode, DqMode::kRelayed);
    return plan.heads_per_item;
  };
  EXPECT_EQ(heads_per_item_of(4, false), 4);
  EXPECT_EQ(heads_per_item_of(6, false), 3);
  EXPECT_EQ(heads_per_item_of(7, false), 1);
  EXPECT_EQ(heads_per_item_of(8, false), 4);
  EXPECT_EQ(heads_per_item_of(8, true), 8);
}

bool is_relayed(int batch, int group, int length, bool causal) {
  const Request request{.shape = {batch, 2 * group, 2, length, length, 128, 128, causal}};
  const auto plan = std::get<BackwardPlan>(plan_backward(request));
  return kBackwardTunings.at(plan.tuning).dq_mode == DqMode::kRelayed;
}

TEST(Plan, OnlyGroupsThatDivideEvenlyRelayLongCausalCalls) {
  for (const int group : {4, 6, 8}) EXPECT_TRUE(is_relayed(16, group, 3584, true)) << group;
  for (const int group : {1, 5, 7}) EXPECT_FALSE(is_relayed(16, group, 3072, true)) << group;
  EXPECT_FALSE(is_relayed(16, 4, 8192, true));
}

TEST(Plan, ALongRelayNeedsAWaveOfKeyTiles) {
  EXPECT_FALSE(is_relayed(4, 6, 2048, true));
  EXPECT_TRUE(is_relayed(12, 6, 2048, true));
  EXPECT_TRUE(is_relayed(16, 6, 512, true));
  // test_short_sequences.py counts on these to relay.
  for (const int group : {6, 7}) EXPECT_TRUE(is_relayed(8, group, 1100, true)) << group;
  EXPECT_TRUE(is_relayed(4, 4, 2500, true));
}

TEST(Plan, WithoutAMaskLargerGroupsRelayFewerKeys) {
  EXPECT_TRUE(is_relayed(64, 1, 1280, false));
  EXPECT_FALSE(is_relayed(64, 4, 1280, false));
  EXPECT_TRUE(is_relayed(64, 4, 768, false));
  EXPECT_FALSE(is_relayed(64, 16, 768, false));
  EXPECT_TRUE(is_relayed(64, 16, 256, false));
}

// The steps of the busiest SM over their mean, when each draws a ticket as soon as it is free.
double imbalance(const Shape& shape, const BackwardPlan& plan) {
  const BackwardTuning& tuning = kBackwardTunings.at(plan.tuning);
  std::vector<int> steps(kSms);
  for (int ticket = 0; ticket < plan.schedule.items(); ++ticket) {
    const int first_key = plan.schedule.item(ticket).rank * tuning.tile_keys;
    *std::ranges::min_element(steps) +=
        query_tiles_of(shape, first_key, tuning.tile_keys, tuning.tile_queries).size();
  }
  return 1.0 * std::ranges::max(steps) * kSms / std::reduce(steps.begin(), steps.end());
}

TEST(Plan, LongCausalBackwardKeepsAllSmsBusyAtAnyLength) {
  for (const auto& [batch, heads, kv_heads] :
       {std::array{1, 32, 8}, {2, 32, 8}, {1, 28, 4}, {1, 32, 32}}) {
    for (const int head_dim : {64, 128, 256}) {
      for (int length = 5200; length < 20000; length += 371) {
        const Shape shape{batch, heads, kv_heads, length, length, head_dim, head_dim, true};
        const auto plan = std::get<BackwardPlan>(plan_backward({.shape = shape}));
        ASSERT_LT(imbalance(shape, plan), 1.15) << test::text({.shape = shape});
      }
    }
  }
}

TEST(Plan, ShortBackwardOfManyHeadsZeroesNoSums) {
  const auto dq_mode_of = [](int batch, int length, int head_dim) {
    const Request request{.shape = {batch, 12, 12, length, length, head_dim, head_dim, true}};
    return kBackwardTunings.at(std::get<BackwardPlan>(plan_backward(request)).tuning).dq_mode;
  };
  EXPECT_EQ(dq_mode_of(64, 256, 64), DqMode::kWhole);
  EXPECT_EQ(dq_mode_of(64, 257, 64), DqMode::kRelayed);
  EXPECT_EQ(dq_mode_of(64, 256, 128), DqMode::kRelayed);
  EXPECT_EQ(dq_mode_of(1, 1024, 128), DqMode::kSummed);
  EXPECT_EQ(dq_mode_of(64, 16384, 128), DqMode::kSummed);
}

TEST(Plan, Float32CoversEveryQueryAndEveryKeyWithTheNarrowerKernel) {
  const auto check = [](const Request& request, const Float32Plan& plan) {
    const Shape& shape = request.shape;
    EXPECT_EQ(plan.head_dim, shape.head_dim > 64 || shape.value_dim > 64 ? 128 : 64);
    expect_covers(request, plan.by_query, shape.batch * shape.heads, shape.q_len,
                  Float32Plan::kOwnRows);
    expect_covers(request, plan.by_key, shape.batch * shape.kv_heads, shape.kv_len,
                  Float32Plan::kOwnRows);
  };
  for_each_plan<Float32Plan>(plan_forward, check);
  for_each_plan<Float32Plan>(plan_backward, check);
}

TEST(Plan, PackedTablesFollowTheSchedules) {
  for_each_plan<ForwardPlan>(plan_forward, [](const Request& request, const ForwardPlan& plan) {
    if (!request.is_packed()) return;
    expect_table_for(plan.schedule, plan.packing.by_query.tiling, false,
                     64 * kForwardTunings.at(plan.tuning).warpgroups);
  });
  for_each_plan<BackwardPlan>(plan_backward, [](const Request& request, const BackwardPlan& plan) {
    if (!request.is_packed()) return;
    expect_table_for(plan.schedule, plan.packing.by_key.tiling, true,
                     kBackwardTunings.at(plan.tuning).tile_keys);
  });
  for_each_plan<Float32Plan>(plan_backward, [](const Request& request, const Float32Plan& plan) {
    if (!request.is_packed()) return;
    expect_table_for(plan.by_query, plan.packing.by_query.tiling, false, Float32Plan::kOwnRows);
    expect_table_for(plan.by_key, plan.packing.by_key.tiling, true, Float32Plan::kOwnRows);
  });
}

template <class Plan>
void expect_fit_mask_sums(const Request& request, const Plan& plan) {
  const MaskGradientPlan& sums = plan.mask_gradient;
  ASSERT_EQ(sums.kind != MaskSums::kNone,
            request.grad_mask_keys > (request.sinks || request.grad_lse ? 0 : 1));
  if (sums.kind == MaskSums::kNone) return;
  const Shape& shape = request.shape;
  const auto terms = std::int64_t{shape.batch} * shape.heads * shape.q_len * shape.kv_len /
                     request.grad_mask_entries;
  EXPECT_EQ(sums.terms_per_entry, static_cast<double>(terms));
  EXPECT_EQ(sums.kind == MaskSums::kInteger, request.deterministic && terms > 2);
  EXPECT_TRUE(sums.kind != MaskSums::kFloat ||
              terms <= (request.dtype == DType::kFloat32 ? 32 : 4096));
}

TEST(Plan, MaskSumsAreExactIfOrderMustNotMatterAndWideIfLong) {
  for_each_plan<BackwardPlan>(plan_backward, expect_fit_mask_sums<BackwardPlan>);
  for_each_plan<Float32Plan>(plan_backward, expect_fit_mask_sums<Float32Plan>);
}

}  // namespace
}  // namespace tilewave::attention
