// The order of a product's tiles, and the choice of their width.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <set>
#include <tuple>
#include <vector>

#include "gemm/scheduler/tile_order.h"
#include "gemm/tuning.h"
#include "support/random.h"

namespace tilewave {
namespace {

// With gaps between them, and in opposite orders in `a` and `out`.
std::vector<RowRun> random_runs(test::Random& random) {
  std::vector<RowRun> runs(random.one_of({1, 2, 5, 20, kMaxRowRuns}));
  RowRun last{.out_row = 1 << 30};
  for (RowRun& run : runs) {
    const bool opens_band = last.rows > 0 && last.band + 1 < kMaxBands && random.coin();
    const int rows = random.length(random.one_of({130, 130, 700, 3000}));
    run = last = {.a_row = last.a_row + last.rows + random.between(0, 9),
                  .out_row = last.out_row - rows - random.between(0, 9),
                  .rows = rows,
                  .band = last.band + (opens_band ? 1 : 0)};
  }
  return runs;
}

template <class Check>
void for_each_order(Check check) {
  for (int seed = 0; seed < 300 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    const std::vector<RowRun> runs = random_runs(random);
    const int column_tiles = random.between(1, 7);
    check(runs, TileOrder(runs, column_tiles, random.one_of({1, 3, group_pairs(4096)})));
  }
}

TEST(GemmOrder, HandsOutEveryTileOfEveryRunOnce) {
  for_each_order([](const std::vector<RowRun>& runs, const TileOrder& order) {
    std::vector<std::array<std::int64_t, 5>> expected;
    for (const auto& [a_row, out_row, rows, band] : runs) {
      for (int row = 0; row < rows; row += kGemmTileRows) {
        const auto height = std::min<std::int64_t>(rows - row, kGemmTileRows);
        for (int column = 0; column < order.column_tiles; ++column) {
          expected.push_back({a_row + row, out_row + row, height, column, band});
        }
      }
    }
    decltype(expected) found;
    for (int ticket = 0; ticket < order.tickets(); ++ticket) {
      for (const int block : {0, 1}) {
        const auto [a_row, out_row, rows, column, band, matrix, is_odd] = order.tile(ticket, block);
        if (rows != 0) found.push_back({a_row, out_row, rows, column, band});
      }
    }
    std::ranges::sort(expected);
    std::ranges::sort(found);
    EXPECT_EQ(found, expected);
  });
}

TEST(GemmOrder, BandsComeInOrderWithTheFewestTicketsThatHoldThem) {
  for_each_order([](const std::vector<RowRun>& runs, const TileOrder& order) {
    std::vector<int> tile_rows(runs.back().band + 1);
    for (const RowRun& run : runs) {
      tile_rows[run.band] += static_cast<int>(ceil_div(run.rows, kGemmTileRows));
    }
    ASSERT_EQ(order.band_count, std::ssize(tile_rows));
    int ticket = 0;
    for (int band = 0; band < order.band_count; ++band) {
      ASSERT_EQ(order.tickets_in(band), (tile_rows[band] + 1) / 2 * order.column_tiles);
      for (int left = order.tickets_in(band); left > 0; --left) {
        ASSERT_EQ(order.tile(ticket++, 0).band, band);
      }
    }
    EXPECT_EQ(order.tickets(), ticket);
  });
}

// An idle block still loads its half of b, and counts towards the band.
TEST(GemmOrder, APairSharesItsColumnsAndBandEvenIfHalfIsIdle) {
  int idle = 0;
  for_each_order([&](const std::vector<RowRun>& /*runs*/, const TileOrder& order) {
    for (int ticket = 0; ticket < order.tickets(); ++ticket) {
      const GemmTile first = order.tile(ticket, 0);
      const GemmTile second = order.tile(ticket, 1);
      ASSERT_EQ(std::tie(first.column_tile, first.band), std::tie(second.column_tile, second.band));
      ASSERT_GT(first.rows, 0);
      idle += second.rows == 0 ? 1 : 0;
    }
  });
  EXPECT_GT(idle, 100);
}

TEST(GemmOrder, AWholeProductHasEachTileOnceAndAtMostOneIdleBlock) {
  test::Random random(0);
  for (int trial = 0; trial < 500; ++trial) {
    const int rows = random.length(5000), column_tiles = random.between(1, 9);
    const TileOrder order(rows, column_tiles, random.one_of({1, 3, group_pairs(4096)}));
    const int tiles = ceil_div(rows, kGemmTileRows) * column_tiles;
    ASSERT_EQ(order.tickets(), ceil_div(tiles, kGemmClusterBlocks));
    ASSERT_EQ(order.tickets_in(0), order.tickets());
    std::set<std::array<int, 2>> found;
    for (int ticket = 0; ticket < order.tickets(); ++ticket) {
      const std::array pair{order.tile(ticket, 0), order.tile(ticket, 1)};
      ASSERT_EQ(pair[0].is_in_odd_row, pair[1].is_in_odd_row);
      ASSERT_TRUE(pair[0].is_in_odd_row ? pair[0].a_row == pair[1].a_row
                                        : pair[0].column_tile == pair[1].column_tile);
      for (const GemmTile& tile : pair) {
        // Some epilogues know an idle tile only by its place.
        const bool is_inside = tile.out_row < rows && tile.column_tile < column_tiles;
        ASSERT_GE(tile.column_tile, 0);
        ASSERT_EQ(tile.rows, is_inside ? std::min(rows - tile.out_row, kGemmTileRows) : 0);
        ASSERT_TRUE(!is_inside || found.insert({tile.out_row, tile.column_tile}).second);
      }
    }
    ASSERT_EQ(std::ssize(found), tiles);
  }
}

TEST(GemmOrder, StepsToANeighbouringColumnWithinABand) {
  for_each_order([](const std::vector<RowRun>& /*runs*/, const TileOrder& order) {
    for (int ticket = 1; ticket < order.tickets(); ++ticket) {
      const GemmTile before = order.tile(ticket - 1, 0);
      const GemmTile tile = order.tile(ticket, 0);
      ASSERT_TRUE(tile.band != before.band || std::abs(tile.column_tile - before.column_tile) <= 1);
    }
  });
}

TEST(GemmOrder, AWaveIsAboutSquare) {
  const std::array<RowRun, 1> all{{{.rows = 8192}}};
  const TileOrder order(all, 32, group_pairs(4096));
  std::set<int> rows;
  std::set<int> columns;
  for (int ticket = 0; ticket < gemm_clusters(132, 0); ++ticket) {
    rows.insert(order.tile(ticket, 0).a_row);
    columns.insert(order.tile(ticket, 0).column_tile);
  }
  EXPECT_EQ(rows.size(), 8);
  EXPECT_EQ(columns.size(), 9);
}

TEST(GemmOrder, ReachesTheLastRowOfTheLargestProduct) {
  const std::array<RowRun, 1> all{{{.rows = 1 << 30}}};
  const TileOrder order(all, 31, group_pairs(4096));
  const GemmTile last = order.tile(order.tickets() - 1, 1);
  EXPECT_EQ(last.out_row + last.rows, 1 << 30);
}

// Whichever cluster draws, it stops at its first ticket past the end.
TEST(GemmTickets, EachIsTakenOnceAndTheLastDrawResetsTheCounter) {
  for (const Tickets tickets : {Tickets{5, false}, {5, true}, {23, false}, {23, true}}) {
    constexpr int kClusters = 5;
    int taken = tickets.draws_first ? 0 : kClusters;
    int drawn = 0;
    for (int working = kClusters; working > 0; ++drawn) {
      ASSERT_EQ(tickets.of_draw(drawn, kClusters * kGemmClusterBlocks), taken);
      if (taken++ >= tickets.count) --working;
    }
    EXPECT_EQ(drawn, tickets.draws(kClusters * kGemmClusterBlocks));
  }
}

TEST(GemmTuning, LeavesAtLeastTheFreeSmsAndWastesAtMostOne) {
  for (const int sms : {114, 131, 132}) {
    for (int free_sms = 0; free_sms <= sms - 2; ++free_sms) {
      const int spare = sms - free_sms - (gemm_clusters(sms, free_sms) * kGemmClusterBlocks);
      ASSERT_TRUE(spare == 0 || spare == 1) << sms << " SMs, " << free_sms << " free";
    }
  }
}

TEST(GemmTuning, ChoosesTheWidthWhoseWavesCostLeast) {
  test::Random random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const int pair_rows = random.between(1, 40);
    const int n = 8 * random.length(1000);
    const int clusters = random.between(1, 66);
    const auto cost = [&](int width) {
      int tickets = 0;
      for (int column = 0; column < n; column += width) tickets += pair_rows;
      int waves = 0;
      for (; tickets > 0; tickets -= clusters) ++waves;
      EXPECT_EQ(gemm_waves(pair_rows, n, width, clusters), waves);
      return waves * wave_cost(width);
    };
    ASSERT_EQ(cost(choose_tile_columns(pair_rows, n, clusters)), std::min(cost(256), cost(128)));
  }
}

TEST(GemmTuning, ASplitTakesEveryStepOfEveryPairOnceAndInOrder) {
  test::Random random(0);
  int splits = 0;
  for (int trial = 0; trial < 1000; ++trial) {
    const Product product{.a = {.rows = random.length(5000), .columns = random.length(20000)},
                          .b = {.columns = random.length(5000)}};
    const Tiling tiling = choose_tiling(product, {}, random.between(1, 70), /*may_split=*/true);
    const KSplit& split = tiling.split;
    ASSERT_LE(split.pairs, KSplit::kMostPairs);
    std::vector<std::int64_t> done(tiling.order.tickets());
    std::set<int> indices;
    for (int ticket = 0; ticket < split.tickets(); ++ticket) {
      const auto [pair, first_step, steps, index] = split.part(ticket);
      ASSERT_TRUE(first_step == done.at(pair) && steps > 0);
      done.at(pair) += steps;
      ASSERT_TRUE(index < split.pairs * split.parts && (index < 0 || indices.insert(index).second));
    }
    ASSERT_EQ(std::ranges::count(done, ceil_div(product.a.columns, kStepTerms)), std::ssize(done));
    splits += split.pairs > 0 ? 1 : 0;
  }
  EXPECT_GT(splits, 100);
}

TEST(GemmTuning, LinesThatAreNotAlignedSlowOnlyNarrowTiles) {
  const auto cost = [](int stride, int columns) {
    return step_cost({.a = {.row_stride = stride}, .b = {.row_stride = 1, .column_stride = stride}},
                     columns);
  };
  EXPECT_EQ(cost(4104, kWideTileColumns), cost(4096, kWideTileColumns));
  EXPECT_GT(cost(4104, kNarrowTileColumns), cost(4096, kNarrowTileColumns));
}

TEST(GemmTuning, LargeProductsGetWideTilesAndSmallOnesNarrow) {
  const auto chosen = [](int m, int n) {
    const Tiling tiling =
        choose_tiling({.a = {.rows = m, .columns = 4096}, .b = {.columns = n}}, {}, 66);
    return std::tuple(tiling.columns, tiling.order.tickets(), tiling.clusters);
  };
  EXPECT_EQ(chosen(4096, 12288), std::tuple(kWideTileColumns, 16 * 48, 66));
  EXPECT_EQ(chosen(512, 2048), std::tuple(kNarrowTileColumns, 2 * 16, 32));
}

}  // namespace
}  // namespace tilewave
