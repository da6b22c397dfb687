// Spans, their tile ranges and the way from a call's options to them, against brute force.
#include "attention/plan/span.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "attention/problem.h"
#include "plan/requests.h"
#include "support/random.h"

namespace tilewave::attention {
namespace {

using test::Random;

struct Scene {
  RowRange q, k;
  WindowBounds window;
  int tile_queries = 64;
  int tile_keys = 128;
  bool blind = false;

  constexpr Span span() const { return blind ? Span::blind(q, k) : Span::of(q, k, window); }

  constexpr bool sees(std::int64_t row, std::int64_t key) const {
    const std::int64_t diagonal =
        window.bottom_right ? k.end - (q.end - row) : k.begin + (row - q.begin);
    return !blind && key >= k.begin && key < k.end && key >= diagonal - window.left &&
           key <= diagonal + window.right;
  }

  constexpr int first_row(int tile) const { return q.begin + (tile * tile_queries); }
  constexpr int first_key(int tile) const { return k.begin + (tile * tile_keys); }
  constexpr int query_tiles() const { return ceil_div(q.size(), tile_queries); }
  constexpr int key_tiles() const { return ceil_div(k.size(), tile_keys); }

  constexpr Tiles keys_of(int query_tile) const {
    return key_tiles_of(span(), first_row(query_tile), tile_queries, tile_keys);
  }
  constexpr Tiles queries_of(int key_tile) const {
    return query_tiles_of(span(), first_key(key_tile), tile_keys, tile_queries);
  }

  // Whether any, and whether all, of a tile's pairs are visible. Rows past the end do not count.
  constexpr std::pair<bool, bool> any_and_all(int query_tile, int key_tile) const {
    bool any = false;
    bool all = true;
    for (int row = first_row(query_tile); row < std::min(first_row(query_tile + 1), q.end); ++row) {
      for (int key = first_key(key_tile); key < first_key(key_tile + 1); ++key) {
        any |= sees(row, key);
        all &= sees(row, key);
      }
    }
    return {any, all};
  }

  testing::Message text() const {
    return testing::Message() << "queries " << q.begin << " to " << q.end << ", keys " << k.begin
                              << " to " << k.end << ", window " << window.left << " and "
                              << window.right << ", bottom right " << window.bottom_right
                              << ", blind " << blind << ", tiles of " << tile_queries << " x "
                              << tile_keys;
  }
};

constexpr bool holds(const Tiles& tiles, int tile) {
  return tile >= tiles.begin && tile < tiles.end;
}

std::vector<Scene> random_scenes() {
  Random random(5);
  const auto range = [&] {
    const int begin = random.one_of({0, random.between(1, 999), kLongestSpan - 500});
    return RowRange{begin, begin + (random.between(0, 19) == 0 ? 0 : random.length(500)), 0};
  };
  const auto side = [&] {
    return random.one_of({0, random.length(40), random.length(500), kUnbounded});
  };
  std::vector<Scene> scenes(1000);
  for (Scene& scene : scenes) {
    scene = {.q = range(),
             .k = range(),
             .window = {side(), side(), random.coin()},
             .tile_queries = random.one_of({16, 64, 128}),
             .tile_keys = random.one_of({16, 64, 80, 128}),
             .blind = random.between(0, 19) == 0};
  }
  return scenes;
}

TEST(Span, LimitsAgreeWithTheDefinition) {
  for (const Scene& scene : random_scenes()) {
    const Span span = scene.span();
    for (int row = scene.q.begin; row < scene.q.end; ++row) {
      // Tiles start with the keys, but the totals of huge rows start before them.
      for (int key = scene.k.begin - 16; key < scene.k.end + 20; ++key) {
        const bool by_query = key >= span.first_key(row) && key < span.key_limit(row);
        const bool by_key =
            key >= scene.k.begin && row >= span.first_query(key) && row < span.query_limit(key);
        if (by_query == scene.sees(row, key) && by_key == by_query) continue;
        FAIL() << "query " << row << ", key " << key << " of " << scene.text();
      }
    }
  }
}

// Both are exact, so each is the other's transpose. A key tile's semaphore count at a tile of dQ is
// its place in that tile's range, and any disagreement would leave it waiting for ever.
TEST(Span, TileRangesAreTheVisibleTilesAndMaskOnlyWhereNeeded) {
  for (const Scene& scene : random_scenes()) {
    SCOPED_TRACE(scene.text());
    for (int query_tile = 0; query_tile < scene.query_tiles(); ++query_tile) {
      for (int key_tile = 0; key_tile < scene.key_tiles(); ++key_tile) {
        const auto [any, all] = scene.any_and_all(query_tile, key_tile);
        const Tiles keys = scene.keys_of(query_tile);
        const Tiles queries = scene.queries_of(key_tile);
        ASSERT_EQ(holds(keys, key_tile), any) << query_tile << ", " << key_tile;
        ASSERT_EQ(holds(queries, query_tile), any) << query_tile << ", " << key_tile;
        ASSERT_EQ(keys.is_cut(key_tile), !all) << query_tile << ", " << key_tile;
        ASSERT_EQ(queries.is_cut(query_tile), !all) << query_tile << ", " << key_tile;
      }
    }
  }
}

// The forward pass gives queries that see nothing one step there, on keys that load as 0.
void expect_inside_or_empty_at_the_end(const Tiles& tiles, int count) {
  EXPECT_GE(tiles.begin, 0);
  EXPECT_LE(tiles.end, count);
  if (tiles.size() > 0) return;
  EXPECT_EQ(std::pair(tiles.begin, tiles.end), std::pair(count, count));
  EXPECT_TRUE(tiles.is_cut(count));
}

TEST(Span, TileRangesAreInsideOrEmptyAtTheEnd) {
  for (const Scene& scene : random_scenes()) {
    for (int tile = 0; tile < scene.query_tiles(); ++tile) {
      expect_inside_or_empty_at_the_end(scene.keys_of(tile), scene.key_tiles());
    }
    for (int tile = 0; tile < scene.key_tiles(); ++tile) {
      expect_inside_or_empty_at_the_end(scene.queries_of(tile), scene.query_tiles());
    }
    ASSERT_FALSE(HasFailure()) << scene.text();
  }
}

constexpr bool is_right_in_its_corners(const Scene& scene) {
  const Span span = scene.span();
  bool right = true;
  for (const int row : {scene.q.begin, scene.q.end - 1}) {
    for (const int key : {scene.k.begin, scene.k.end - 1}) {
      const int query_tile = (row - scene.q.begin) / scene.tile_queries;
      const int key_tile = (key - scene.k.begin) / scene.tile_keys;
      const bool seen = scene.sees(row, key);
      const bool visited = holds(scene.keys_of(query_tile), key_tile);
      right &= seen == (key >= span.first_key(row) && key < span.key_limit(row));
      right &= seen == (row >= span.first_query(key) && row < span.query_limit(key));
      right &= visited == holds(scene.queries_of(key_tile), query_tile) && (visited || !seen);
      // Kernels also ask about a tile's rows past the end.
      right &=
          span.first_key(row + 128) >= scene.k.begin && span.key_limit(row + 128) <= scene.k.end;
      right &= span.query_limit(key + 128) <= scene.q.end;
    }
  }
  return right;
}

constexpr bool are_extremes_right(bool bottom_right) {
  constexpr RowRange kFirst{0, 1, 0};
  constexpr RowRange kLast{kLongestSpan - 1, kLongestSpan, 0};
  constexpr RowRange kAll{0, kLongestSpan, 0};
  bool right = true;
  for (const RowRange q : {kFirst, kLast, kAll}) {
    for (const RowRange k : {kFirst, kLast, kAll}) {
      right &= is_right_in_its_corners({.q = q, .k = k, .blind = true});
      for (const int before : {0, kLongestSpan - 2, kUnbounded}) {
        for (const int after : {0, kLongestSpan - 2, kUnbounded}) {
          right &=
              is_right_in_its_corners({.q = q, .k = k, .window = {before, after, bottom_right}});
        }
      }
    }
  }
  return right;
}

// An overflow in a constant expression does not compile.
static_assert(are_extremes_right(false));
static_assert(are_extremes_right(true));

std::vector<test::Problem> all_small_windows() {
  const std::vector<std::optional<std::int64_t>> sides{std::nullopt, 0,        1, 2, 3, 4, 5, 6,
                                                       kUnbounded,   INT64_MAX};
  std::vector<test::Problem> problems;
  for (const int q_len : {1, 2, 3, 6}) {
    for (const int kv_len : {1, 2, 3, 6}) {
      for (const auto& left : sides) {
        for (const auto& right : sides) {
          for (int flags = 0; flags < 4; ++flags) {
            problems.push_back({.q_len = q_len,
                                .kv_len = kv_len,
                                .causal = flags % 2 == 1,
                                .window = {left, right},
                                .bottom_right = flags / 2 == 1});
          }
        }
      }
    }
  }
  return problems;
}

Request request_of(const test::Problem& problem) {
  return test::request_for({1, 1, 1, problem.q_len, problem.kv_len, 64, 64}, problem.dtype,
                           problem.options());
}

template <class Sees>
bool sees_the_same(const test::Problem& problem, Sees sees) {
  const test::Sequence whole{0, 0, problem.q_len, 0, problem.kv_len};
  for (int row = 0; row < problem.q_len; ++row) {
    for (int key = 0; key < problem.kv_len; ++key) {
      if (sees(row, key) != problem.sees(whole, row, key)) return false;
    }
  }
  return true;
}

TEST(WindowBounds, RequestSeesWhatTheOptionsSay) {
  for (const test::Problem& problem : all_small_windows()) {
    const Request request = request_of(problem);
    const Span span = request.whole();
    ASSERT_TRUE(sees_the_same(problem, [&](int row, int key) {
      return key >= span.first_key(row) && key < span.key_limit(row);
    })) << problem;
    // Kernels without spans go by the shape alone.
    ASSERT_TRUE(request.needs_spans() ||
                sees_the_same(problem,
                              [&](int row, int key) { return key < request.shape.key_limit(row); }))
        << problem;
  }
}

TEST(WindowBounds, NeedsSpansOnlyWhereNoShapeWouldDo) {
  for (const test::Problem& problem : all_small_windows()) {
    const bool is_full = sees_the_same(problem, [](int /*row*/, int /*key*/) { return true; });
    const bool is_causal = sees_the_same(problem, [](int row, int key) { return key <= row; });
    ASSERT_EQ(request_of(problem).needs_spans(), !is_full && !is_causal) << problem;
  }
}

// The host does not know how long each sequence is.
TEST(WindowBounds, OfPackedSequencesIsNotSimplified) {
  for (test::Problem problem : all_small_windows()) {
    problem.packed = test::Starts{{0, 1}};
    const Request request = request_of(problem);
    const auto side = [](std::optional<std::int64_t> size) {
      return std::min<std::int64_t>(size.value_or(INT64_MAX), kUnbounded);
    };
    ASSERT_FALSE(request.shape.causal) << problem;
    ASSERT_EQ(request.window.left, side(problem.window.left)) << problem;
    ASSERT_EQ(request.window.right, problem.causal ? 0 : side(problem.window.right)) << problem;
    ASSERT_EQ(request.window.bottom_right, problem.bottom_right) << problem;
  }
}

}  // namespace
}  // namespace tilewave::attention
