// Tile ranges and the order of work, against brute force.
#include "attention/plan/shape.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "attention/plan/schedule.h"
#include "support/random.h"

namespace tilewave::attention {
namespace {

using test::Random;

struct Tiling {
  Shape shape;
  int tile_queries;
  int tile_keys;

  bool sees(int row, int key) const { return key < shape.kv_len && (!shape.causal || key <= row); }

  // Whether any, and whether all, of a tile's pairs are visible. Rows past q_len do not count.
  std::pair<bool, bool> any_and_all(int query_tile, int key_tile) const {
    bool any = false;
    bool all = true;
    const int row_end = std::min((query_tile + 1) * tile_queries, shape.q_len);
    for (int row = query_tile * tile_queries; row < row_end; ++row) {
      for (int key = key_tile * tile_keys; key < (key_tile + 1) * tile_keys; ++key) {
        any |= sees(row, key);
        all &= sees(row, key);
      }
    }
    return {any, all};
  }

  int query_tiles() const { return ceil_div(shape.q_len, tile_queries); }
  int key_tiles() const { return ceil_div(shape.kv_len, tile_keys); }

  testing::Message text() const {
    return testing::Message() << shape.q_len << " x " << shape.kv_len << ", causal " << shape.causal
                              << ", tiles of " << tile_queries << " x " << tile_keys;
  }
};

std::vector<Tiling> random_tilings() {
  Random random(1);
  std::vector<Tiling> tilings(400);
  for (Tiling& tiling : tilings) {
    tiling = {.shape = {.q_len = random.length(600),
                        .kv_len = random.length(600),
                        .causal = random.coin()},
              .tile_queries = random.one_of({16, 64, 128, 192}),
              .tile_keys = random.one_of({16, 64, 80, 128})};
  }
  return tilings;
}

TEST(Shape, KeyLimitAndFirstQueryAgreeWithTheDefinition) {
  for (const Tiling& tiling : random_tilings()) {
    const Shape& shape = tiling.shape;
    for (int row = 0; row < shape.q_len; row += 3) {
      for (int key = 0; key < shape.kv_len + 20; ++key) {
        ASSERT_EQ(key < shape.key_limit(row), tiling.sees(row, key)) << tiling.text();
        ASSERT_EQ(row >= shape.first_query(key), tiling.sees(row, key)) << tiling.text();
      }
    }
  }
}

TEST(Shape, KeyTilesAreTheVisibleOnesAndMaskOnlyWhereNeeded) {
  for (const Tiling& tiling : random_tilings()) {
    SCOPED_TRACE(tiling.text());
    for (int query_tile = 0; query_tile < tiling.query_tiles(); ++query_tile) {
      const Tiles tiles = key_tiles_of(tiling.shape, query_tile * tiling.tile_queries,
                                       tiling.tile_queries, tiling.tile_keys);
      ASSERT_EQ(tiles.begin, 0);
      for (int key_tile = 0; key_tile <= tiling.key_tiles(); ++key_tile) {
        const auto [any, all] = tiling.any_and_all(query_tile, key_tile);
        ASSERT_EQ(key_tile < tiles.end, any) << query_tile << ", " << key_tile;
        ASSERT_EQ(!tiles.is_cut(key_tile), all) << query_tile << ", " << key_tile;
      }
    }
  }
}

TEST(Shape, QueryTilesAreTheVisibleOnesAndMaskOnlyWhereNeeded) {
  for (const Tiling& tiling : random_tilings()) {
    SCOPED_TRACE(tiling.text());
    for (int key_tile = 0; key_tile < tiling.key_tiles(); ++key_tile) {
      const Tiles tiles = query_tiles_of(tiling.shape, key_tile * tiling.tile_keys,
                                         tiling.tile_keys, tiling.tile_queries);
      ASSERT_EQ(tiles.end, tiling.query_tiles());
      ASSERT_LE(tiles.begin, tiles.end);
      for (int query_tile = 0; query_tile < tiles.end; ++query_tile) {
        const auto [any, all] = tiling.any_and_all(query_tile, key_tile);
        ASSERT_EQ(query_tile >= tiles.begin, any) << query_tile << ", " << key_tile;
        ASSERT_EQ(!tiles.is_cut(query_tile), all) << query_tile << ", " << key_tile;
      }
    }
  }
}

// The order as schedule.h describes it: cohort by cohort, then rank by rank.
std::vector<std::pair<int, int>> heads_and_ranks(const Schedule& schedule) {
  std::vector<std::pair<int, int>> order;
  int begin = 0;
  const auto add_cohort_until = [&](int end) {
    for (int rank = 0; rank < schedule.tiles; ++rank) {
      for (int head = begin; head < end; ++head) order.emplace_back(head, rank);
    }
    begin = end;
  };
  const int regular = schedule.heads - schedule.last_cohort;
  for (int end = regular % schedule.cohort; end <= regular; end += schedule.cohort) {
    add_cohort_until(end);
  }
  add_cohort_until(schedule.heads);
  return order;
}

TEST(Schedule, HandsOutEveryItemOnceByCohortAndRank) {
  Random random(2);
  for (int trial = 0; trial < 500; ++trial) {
    const int heads = random.between(1, 70);
    const Schedule schedule{.heads = heads,
                            .tiles = random.between(1, 12),
                            .cohort = random.between(1, heads),
                            .last_cohort = trial % 2 * random.between(1, heads)};
    std::vector<std::pair<int, int>> order;
    for (int ticket = 0; ticket < schedule.items(); ++ticket) {
      const Schedule::Item item = schedule.item(ticket);
      order.emplace_back(item.head, item.rank);
    }
    ASSERT_EQ(std::ssize(std::set(order.begin(), order.end())), heads * schedule.tiles);
    ASSERT_EQ(order, heads_and_ranks(schedule)) << "cohort " << schedule.cohort;
  }
}

// An item waits for the rank before it, so that one must have been drawn.
TEST(Stagger, HandsOutEveryItemOnceAndAfterItsLeader) {
  Random random(3);
  for (int trial = 0; trial < 500; ++trial) {
    const Schedule schedule{
        .heads = random.between(1, 70), .tiles = random.between(1, 12), .cohort = 1};
    const Stagger stagger{.lag = random.between(1, 9)};
    std::vector<int> ranks_drawn(schedule.heads);
    for (unsigned ticket = 0; ticket < stagger.tickets(schedule); ++ticket) {
      const auto [head, rank] = stagger.item(schedule, ticket);
      if (head < 0 || head >= schedule.heads) continue;
      ASSERT_EQ(rank, ranks_drawn[head]++);
    }
    ASSERT_EQ(ranks_drawn, std::vector(schedule.heads, schedule.tiles));
  }
}

TEST(Schedule, CountsWavesFromTheStartOfEachCohort) {
  const Schedule schedule{.heads = 10, .tiles = 64, .cohort = 4, .last_cohort = 6};
  EXPECT_EQ(schedule.wave({.head = 3, .rank = 32}), 0);
  EXPECT_EQ(schedule.wave({.head = 3, .rank = 33}), 1);
  EXPECT_EQ(schedule.wave({.head = 4, .rank = 21}), 0);
  EXPECT_EQ(schedule.wave({.head = 4, .rank = 22}), 1);
  EXPECT_EQ(schedule.wave({.head = 9, .rank = 44}), 2);
}

TEST(Schedule, LargestCountEndsAtTheLastItem) {
  for (const int cohort : {1, 7, 1 << 20}) {
    const Schedule schedule{.heads = 1 << 20, .tiles = 1 << 10, .cohort = cohort};
    const Schedule::Item last = schedule.item(schedule.items() - 1);
    EXPECT_EQ(last.head, schedule.heads - 1);
    EXPECT_EQ(last.rank, schedule.tiles - 1);
  }
}

TEST(Schedule, CounterIsZeroAgainWhenEveryBlockHasLeft) {
  Random random(3);
  for (int trial = 0; trial < 200; ++trial) {
    const Schedule schedule{
        .heads = random.between(1, 40), .tiles = random.between(1, 9), .cohort = 1};
    const int blocks = random.between(1, 132);
    unsigned counter = 0;
    int done = 0;
    for (int running = blocks; running > 0;) {
      const unsigned ticket = counter;
      counter = ticket == schedule.last_ticket(blocks) ? 0 : ticket + 1;
      if (std::cmp_less(ticket, schedule.items())) {
        ASSERT_LE(++done, schedule.items());
      } else {
        --running;
      }
    }
    ASSERT_EQ(done, schedule.items());
    ASSERT_EQ(counter, 0U);
  }
}

}  // namespace
}  // namespace tilewave::attention
