// The model of a product beside its collective, and the search for cuts against brute force.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <set>
#include <vector>

#include "overlap/bands.h"
#include "overlap/model.h"
#include "support/random.h"
#include "support/refusal.h"
#include "tilewave/plan.h"

namespace tilewave {
namespace {

using enum Collective;
using overlap::cuttable;
using test::is_refused;
using Numbers = std::vector<std::int64_t>;

constexpr std::array kCollectives{kAllReduce, kReduceScatter, kAllToAll, kAllGather};
constexpr std::int64_t kMiB = 1 << 20;

// 100 bytes a ns on any number of SMs, and waves of 100 us.
Timings steady_timings() {
  const std::vector<CurvePoint> points{{100, 1}, {200, 2}};
  return {.sms = 132, .wave_ns = 100'000, .curves = {{0, points}, {4, points}}};
}

// Measured curves are noisy, so these need not rise.
Timings random_timings(test::Random& random) {
  Timings timings{.sms = random.one_of({114, 132}), .wave_ns = random.between(1000, 300'000)};
  for (const int comm_sms : {8, 0, 4, 16}) {
    LinkCurve& curve = timings.curves.emplace_back(comm_sms);
    curve.drag_percent = random.one_of({0, 15, 90});
    const int latency = random.between(1, 30'000);
    const int bytes_per_ns = random.between(10, 300);
    for (std::int64_t bytes = kMiB / 4; bytes <= 32 * kMiB; bytes *= 2) {
      curve.points.push_back({bytes, latency + (bytes / bytes_per_ns * random.between(4, 12) / 8)});
    }
  }
  return timings;
}

// With at most so many units of rows to cut, the last of them often ragged.
FusedShape random_shape(test::Random& random, Collective collective, int most_units) {
  FusedShape shape{.collective = collective, .ranks = random.one_of({2, 3, 4, 8, 32})};
  shape.m = shape.ranks;
  shape.n = 8 * random.length(1500);
  shape.k = 8 * random.length(1500);
  const overlap::Cuttable rows = cuttable(shape);
  const std::int64_t length = rows.unit * random.between(1, most_units);
  shape.m = rows.parts * (length - (random.coin() ? random.between(1, 127) : 0));
  return shape;
}

std::int64_t best_of_all_cuts(const FusedShape& shape, const Timings& timings, int comm_sms) {
  const overlap::Cuttable rows = cuttable(shape);
  const auto places = static_cast<int>((rows.length - 1) / rows.unit);
  std::int64_t best = std::numeric_limits<std::int64_t>::max();
  for (int cuts = 1; cuts < 1 << places; ++cuts) {
    Plan plan{comm_sms, {}};
    for (int place = 0; place < places; ++place) {
      if ((cuts >> place & 1) != 0) plan.band_ends.push_back((place + 1) * rows.unit);
    }
    plan.band_ends.push_back(rows.length);
    if (std::ssize(plan.band_ends) > rows.most_bands) continue;
    best = std::min(best, predict(shape, timings, plan));
  }
  return best;
}

TEST(Planner, FindsTheBestOfAllCuts) {
  std::set<std::int64_t> band_counts;
  for (int seed = 0; seed < 300; ++seed) {
    test::Random random(seed);
    const FusedShape shape = random_shape(random, kCollectives[seed % 3], 9);
    const Timings timings = random_timings(random);
    const std::vector<Prediction> all = best_plans(shape, timings);
    ASSERT_EQ(all.size(), cuttable(shape).length > cuttable(shape).unit ? 3 : 0) << seed;
    for (const auto& [plan, ns] : all) {
      ASSERT_EQ(ns, best_of_all_cuts(shape, timings, plan.comm_sms)) << seed;
      band_counts.insert(std::ssize(plan.band_ends));
    }
  }
  EXPECT_GE(band_counts.size(), 6);
}

TEST(Planner, GathersInTheBestOfEvenCuts) {
  for (int seed = 0; seed < 100; ++seed) {
    test::Random random(seed);
    const FusedShape shape = random_shape(random, kAllGather, 20);
    const Timings timings = random_timings(random);
    const std::vector<Prediction> all = best_plans(shape, timings);
    ASSERT_EQ(all.size(), cuttable(shape).length >= cuttable(shape).unit ? 3 : 0) << seed;
    for (const auto& [plan, ns] : all) {
      for (int bands = 1; bands <= kMaxBands; ++bands) {
        ASSERT_LE(ns, predict(shape, timings, even_plan(shape, bands, plan.comm_sms))) << seed;
      }
    }
  }
}

TEST(Planner, GivesOnePlanThatFitsTheKernelForEachCapFastestFirst) {
  for (int seed = 0; seed < 100; ++seed) {
    test::Random random(seed);
    const FusedShape shape = random_shape(random, kCollectives[seed % 4], 500);
    const Timings timings = random_timings(random);
    const std::vector<Prediction> all = best_plans(shape, timings);
    ASSERT_TRUE(std::ranges::is_sorted(all, {}, &Prediction::ns)) << seed;
    std::set<int> caps;
    for (const auto& [plan, ns] : all) {
      ASSERT_EQ(ns, predict(shape, timings, plan)) << seed;
      ASSERT_LE(std::ssize(plan.band_ends) * cuttable(shape).parts, kMaxRowRuns) << seed;
      caps.insert(plan.comm_sms);
    }
    ASSERT_EQ(caps.size(), all.size()) << seed;
  }
}

TEST(Planner, OneRankHasNothingToGather) {
  EXPECT_TRUE(best_plans({kAllGather, 1, 8192, 8192, 8192}, steady_timings()).empty());
}

// 64 clusters take 512 rows of this in a wave, and the link takes as many in 83886 ns.
TEST(Planner, HidesAllButTheLastBandOfAFastLink) {
  const FusedShape shape{kAllReduce, 2, 4096, 8192, 1024};
  const Timings timings = steady_timings();
  const std::int64_t whole = predict(shape, timings, {4, {4096}});
  const std::int64_t fixed = whole - (8 * timings.wave_ns) - predict_collective(shape, timings);
  EXPECT_GT(fixed, 0);
  EXPECT_LE(fixed, 20'000);
  EXPECT_EQ(predict(shape, timings, even_plan(shape, 8, 4)),
            (8 * timings.wave_ns) + 83'886 + fixed);
}

TEST(Planner, HidesAllButTheFirstWaveBehindASlowLink) {
  const FusedShape shape{kReduceScatter, 2, 4096, 8192, 1024};
  Timings timings = steady_timings();
  timings.wave_ns = 50'000;
  const std::int64_t limit = timings.wave_ns + predict_collective(shape, timings);
  const std::int64_t best = best_plans(shape, timings).at(0).ns;
  EXPECT_GT(best, limit);
  EXPECT_LT(best, limit + timings.wave_ns);
}

TEST(Planner, OnlyTheLastBandOfASumEscapesTheCap) {
  Timings timings = steady_timings();
  timings.wave_ns = 1;
  Timings slower = timings;
  slower.curves[1].points = {{100, 2}, {200, 4}};
  const auto loss = [&](const FusedShape& shape) {
    const Plan plan = even_plan(shape, 2, 4);
    return predict(shape, slower, plan) - predict(shape, timings, plan);
  };
  EXPECT_EQ(loss({kAllReduce, 2, 1024, 10'000, 8}), 512 * 200);
  EXPECT_EQ(loss({kAllGather, 2, 1024, 8, 10'000}), 1024 * 200);
}

TEST(Planner, AWaveTimeGivesBackTheProductsTime) {
  for (int seed = 0; seed < 100; ++seed) {
    test::Random random(seed);
    const FusedShape shape = random_shape(random, kAllReduce, 40);
    const int gemm_ns = random.between(100'000, 10'000'000);
    Timings timings = steady_timings();
    timings.wave_ns = wave_ns_from(shape, timings.sms, gemm_ns);
    const std::int64_t whole = predict(shape, timings, {4, {shape.m}});
    ASSERT_NEAR(whole - predict_collective(shape, timings), gemm_ns, 10'000) << seed;
  }
  EXPECT_EQ(wave_ns_from({kAllReduce, 2, 4096, 4096, 8}, 132, 1), 1);
}

TEST(Planner, CurvesAreFlatThenLinearThenKeepTheirLastBandwidth) {
  const Timings timings{.curves = {{0, {{1000, 50}, {2000, 150}, {4000, 110}, {8000, 400}}}}};
  const std::vector<CurvePoint> expected{{2, 50},     {1000, 50},  {1500, 100},   {2000, 150},
                                         {3000, 130}, {8000, 400}, {20'000, 1000}};
  for (const auto& [bytes, ns] : expected) {
    EXPECT_EQ(predict_collective({kAllReduce, 2, bytes / 2, 1, 1}, timings), ns) << bytes;
  }
}

TEST(Planner, CountsTheBytesOfTheProductOrOfTheGatheredOperand) {
  for (const Collective collective : kCollectives) {
    EXPECT_EQ(predict_collective({collective, 4, 100, 30, 70}, steady_timings()),
              collective == kAllGather ? 140 : 60);
  }
}

TEST(Planner, TheLargestInputsDoNotOverflow) {
  const std::vector<CurvePoint> points{{1, 1}, {2, std::int64_t{1} << 40}};
  const Timings timings{.sms = 6, .wave_ns = 1 << 30, .curves = {{0, points}, {4, points}}};
  for (const Collective collective : kCollectives) {
    const FusedShape shape{collective, 2, 1 << 30, 1 << 10, 1 << 10};
    EXPECT_GT(best_plans(shape, timings).at(0).ns, std::int64_t{1} << 53);
  }
}

TEST(Planner, EvenPlansHaveAsManyBandsAsFitAndDifferByAUnit) {
  for (int seed = 0; seed < 1000; ++seed) {
    test::Random random(seed);
    const FusedShape shape = random_shape(random, kCollectives[seed % 4], 40);
    const auto [length, unit, parts, most_bands] = cuttable(shape);
    const int bands = random.between(1, 20);
    const Plan plan = even_plan(shape, bands, 6);
    ASSERT_NO_THROW(overlap::check_plan(plan, length)) << seed;
    ASSERT_EQ(plan.comm_sms, 6);
    ASSERT_EQ(plan.band_ends.size(),
              std::min<std::int64_t>({bands, most_bands, (length + unit - 1) / unit}));
    Numbers units;
    std::int64_t begin = 0;
    for (const std::int64_t end : plan.band_ends) {
      ASSERT_EQ(begin % unit, 0) << seed;
      units.push_back((end - begin + unit - 1) / unit);
      begin = end;
    }
    ASSERT_LE(std::ranges::max(units) - std::ranges::min(units), 1) << seed;
  }
}

TEST(Planner, CutsLeaveNoBlockOfAPairIdle) {
  EXPECT_EQ(even_plan({kAllReduce, 2, 600, 8, 8}, 4, 8).band_ends, (Numbers{256, 512, 600}));
  EXPECT_EQ(even_plan({kReduceScatter, 2, 600, 8, 8}, 4, 8).band_ends, (Numbers{128, 256, 300}));
  EXPECT_EQ(even_plan({kReduceScatter, 3, 900, 8, 8}, 4, 8).band_ends, (Numbers{256, 300}));
  EXPECT_EQ(even_plan({kReduceScatter, 8, 1024, 8, 8}, 4, 8).band_ends, (Numbers{128}));
}

TEST(Planner, RefusesBadShapes) {
  const auto planning = [](const FusedShape& shape) {
    return [=] { best_plans(shape, steady_timings()); };
  };
  EXPECT_TRUE(is_refused(planning({kAllReduce, 0, 8, 8, 8}), {"plan: ", "0 ranks"}));
  EXPECT_TRUE(is_refused(planning({kAllReduce, 129, 8, 8, 8}), {"129 ranks", "from 1 to 128"}));
  EXPECT_TRUE(is_refused(planning({kAllReduce, 2, 8, 0, 7}), {"8, 0 and 7"}));
  EXPECT_TRUE(is_refused(planning({kAllReduce, 2, 8, 8, (1 << 30) + 1}), {"from 1 to 2^30"}));
  EXPECT_TRUE(is_refused(planning({kAllReduce, 2, 1 << 30, 1 << 11, 8}), {"2^40 elements"}));
  for (const Collective collective : {kReduceScatter, kAllToAll, kAllGather}) {
    EXPECT_TRUE(is_refused(planning({collective, 4, 1001, 8, 8}), {"m is 1001", "4 ranks"}));
  }
}

TEST(Planner, RefusesBadTimings) {
  const auto planning = [](const Timings& timings) {
    return [=] { best_plans({kAllReduce, 2, 4096, 4096, 4096}, timings); };
  };
  const std::vector<LinkCurve> curves = steady_timings().curves;
  EXPECT_TRUE(is_refused(planning({132, 0, curves}), {"plan: ", "wave_ns is 0"}));
  EXPECT_TRUE(is_refused(planning({5, 1, curves}), {"comm_sms is 4", "5 SMs"}));
  EXPECT_TRUE(is_refused(planning({132, 1, {curves[1]}}), {"no curve", "comm_sms 0"}));
  const auto with = [&](const std::vector<CurvePoint>& points) {
    return planning({132, 1, {curves[0], {4, points}}});
  };
  EXPECT_TRUE(is_refused(with({{100, 1}}), {"two points", "comm_sms 4"}));
  EXPECT_TRUE(is_refused(with({{100, 1}, {100, 2}}), {"after 100 bytes", "must rise"}));
  EXPECT_TRUE(is_refused(with({{100, 1}, {200, 0}}), {"0 ns for 200 bytes"}));
}

TEST(Planner, RefusesPlansAndFiguresThatDoNotFit) {
  const FusedShape shape{kReduceScatter, 2, 4096, 4096, 4096};
  const Timings timings = steady_timings();
  EXPECT_TRUE(is_refused([&] { predict(shape, timings, {4, {4096}}); }, {"must end at 2048"}));
  EXPECT_TRUE(is_refused([&] { predict(shape, timings, {8, {2048}}); }, {"comm_sms 8"}));
  EXPECT_TRUE(is_refused([&] { even_plan(shape, 0, 8); }, {"bands is 0"}));
  EXPECT_TRUE(is_refused([&] { wave_ns_from(shape, 132, 0); }, {"0 ns on 132 SMs"}));
  EXPECT_TRUE(is_refused([&] { wave_ns_from(shape, 1, 1000); }, {"1000 ns on 1 SMs"}));
}

TEST(Planner, PrefersTheCapThatDragsLess) {
  Timings timings = steady_timings();
  timings.curves.push_back({2, timings.curves[0].points});
  for (const Collective collective : kCollectives) {
    for (const int dragging : {1, 2}) {
      Timings dragged = timings;
      dragged.curves[dragging].drag_percent = 50;
      const std::vector<Prediction> plans = best_plans({collective, 2, 4096, 8192, 8192}, dragged);
      EXPECT_EQ(plans.back().plan.comm_sms, timings.curves[dragging].comm_sms);
      EXPECT_GT(plans.back().ns, plans.front().ns);
    }
  }
}

}  // namespace
}  // namespace tilewave
