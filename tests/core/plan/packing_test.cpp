// How packed lengths become segments, rows of a workspace and tickets.
#include "attention/plan/packing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "attention/problem.h"
#include "support/random.h"

namespace tilewave::attention {
namespace {

using test::Random;

struct Packed {
  test::Starts starts;
  int q_len;
  int kv_len;

  test::Problem problem() const { return {.q_len = q_len, .kv_len = kv_len, .packed = starts}; }
  int length(bool of_keys) const { return of_keys ? kv_len : q_len; }

  Lengths lengths() const {
    return {.q_starts = starts.q.data(),
            .kv_starts = starts.kv.data(),
            .segments = static_cast<int>(starts.q.size()) + 1,
            .q_len = q_len,
            .kv_len = kv_len,
            .window = {}};
  }

  bool is_malformed() const {
    bool found = false;
    for (int entry = 0; entry < std::ssize(starts.q); ++entry)
      found |= lengths().is_malformed(entry);
    return found;
  }

  std::vector<Segment> segments() const {
    std::vector<Segment> all(lengths().segments);
    const bool malformed = is_malformed();
    for (int i = 0; i < std::ssize(all); ++i) all[i] = lengths().segment(i, malformed);
    return all;
  }
};

const RowRange& side(const Span& span, bool of_keys) { return of_keys ? span.k : span.q; }

// Returns the starts and the number of tokens.
std::pair<std::vector<std::int32_t>, int> random_side(Random& random, int count) {
  const int longest = random.one_of({17, 40, 400});
  const auto size = [&] {
    return random.one_of({0, 1, random.length(longest), random.length(longest)});
  };
  std::vector<std::int32_t> starts{random.coin() ? 0 : size()};
  while (std::ssize(starts) <= count) starts.push_back(starts.back() + size());
  const int length = std::max(starts.back() + (random.coin() ? 0 : size()), 1);
  if (random.between(0, 5) == 0) {
    std::int32_t& entry = starts[random.between(0, count)];
    entry = random.one_of({-1, INT_MIN, INT_MAX, length + 1, entry - 1, entry + 1});
  }
  return {starts, length};
}

std::vector<Packed> random_packings() {
  Random random(8);
  std::vector<Packed> packings(1000);
  for (Packed& packed : packings) {
    const int count = random.between(0, random.one_of({2, 30}));
    const auto [q_starts, q_len] = random_side(random, count);
    const auto [kv_starts, kv_len] = random_side(random, count);
    packed = {.starts = {q_starts, kv_starts}, .q_len = q_len, .kv_len = kv_len};
  }
  return packings;
}

TEST(Packing, FindsMalformedLengths) {
  int malformed = 0;
  for (const Packed& packed : random_packings()) {
    ASSERT_EQ(packed.is_malformed(), packed.problem().is_malformed()) << packed.problem();
    malformed += packed.is_malformed() ? 1 : 0;
  }
  EXPECT_GT(malformed, 100);
  EXPECT_LT(malformed, 500);
}

TEST(Packing, SegmentsHaveEveryTokenOnceWhateverTheLengths) {
  for (const Packed& packed : random_packings()) {
    SCOPED_TRACE(packed.problem());
    for (const bool of_keys : {false, true}) {
      int end = 0;
      for (const Segment& segment : packed.segments()) {
        const RowRange& range = side(segment.span, of_keys);
        ASSERT_EQ(range.begin, end);
        ASSERT_GE(range.size(), 0);
        end = range.end;
      }
      ASSERT_EQ(end, packed.length(of_keys));
    }
  }
}

TEST(Packing, QueriesSeeTheKeysOfTheirSequenceAndOthersNothing) {
  for (const Packed& packed : random_packings()) {
    const test::Problem problem = packed.problem();
    const bool malformed = problem.is_malformed();
    SCOPED_TRACE(problem);
    for (const auto& [span, fixed_sink] : packed.segments()) {
      for (int row = span.q.begin; row < span.q.end; ++row) {
        if (const auto sequence = malformed ? std::nullopt : problem.sequence_of(row)) {
          ASSERT_EQ(span.first_key(row), sequence->kv_begin) << row;
          ASSERT_EQ(span.key_limit(row), sequence->kv_end) << row;
          ASSERT_EQ(fixed_sink, 0) << row;
        } else {
          ASSERT_GE(span.first_key(row), span.key_limit(row)) << row;
          ASSERT_TRUE(malformed ? std::isnan(fixed_sink) : fixed_sink == -INFINITY) << row;
        }
      }
    }
  }
}

TEST(Packing, PaddedStripsAreAlignedApartAndInside) {
  for (const Packed& packed : random_packings()) {
    SCOPED_TRACE(packed.problem());
    for (const bool of_keys : {false, true}) {
      int end = 0;
      for (const Segment& segment : packed.segments()) {
        const RowRange& range = side(segment.span, of_keys);
        const int begin = range.begin + range.padding;
        ASSERT_EQ(begin % 16, 0);
        ASSERT_GE(begin, end);
        end = begin + (16 * ceil_div(range.size(), 16));
      }
      ASSERT_LE(end, padded_length(packed.length(of_keys), packed.lengths().segments));
    }
  }
}

TEST(Packing, SpanAtFindsATokenByItsRowAndByItsPaddedRow) {
  for (const Packed& packed : random_packings()) {
    SCOPED_TRACE(packed.problem());
    std::vector<Span> spans;
    for (const Segment& segment : packed.segments()) spans.push_back(segment.span);
    const auto find = [&](int place, auto start) {
      return &span_at(spans.data(), static_cast<int>(spans.size()), place, start);
    };
    const auto plain = [](const Span& span) { return span.q.begin; };
    const auto padded = [](const Span& span) { return span.q.begin + span.q.padding; };
    for (const Span& span : spans) {
      for (int row = span.q.begin; row < span.q.end; ++row) {
        ASSERT_EQ(find(row, plain), &span) << row;
        ASSERT_EQ(find(row + span.q.padding, padded), &span) << row;
      }
    }
  }
}

Tiling random_tiling(Random& random, const Packed& packed) {
  const bool by_key = random.coin();
  const int tile_rows = random.one_of({64, 80, 128});
  const int sharing = random.one_of({1, 1, 3});
  return {.by_key = by_key,
          .tile_rows = tile_rows,
          .slots = Tiling::most_slots(packed.length(by_key), packed.lengths().segments, tile_rows),
          .heads = sharing * random.between(1, 5),
          .sharing = sharing,
          .cohort_rows = random.one_of({1, 500, 1 << 20}),
          .least_cohort = random.one_of({1, 1, 4, 32})};
}

// As packing.cu fills the table, but for the order of the segments, on which nothing may depend.
std::vector<Slot> used_slots(Random& random, const Tiling& tiling, std::vector<Segment> segments) {
  std::vector<Slot> slots;
  for (; !segments.empty(); segments.pop_back()) {
    std::swap(segments.back(), segments[random.between(0, static_cast<int>(segments.size()) - 1)]);
    const Slot slot = tiling.slot(segments.back(), static_cast<int>(slots.size()));
    slots.insert(slots.end(), slot.tiles, slot);
  }
  return slots;
}

// A block leaves at its first ticket without work, and a rank may wait for the ranks before it.
TEST(Packing, TicketsGoThroughEveryTileOfEveryHeadOnceByRankAndWithoutAGap) {
  Random random(9);
  for (const Packed& packed : random_packings()) {
    SCOPED_TRACE(packed.problem());
    const Tiling tiling = random_tiling(random, packed);
    std::vector<Slot> slots = used_slots(random, tiling, packed.segments());
    ASSERT_LE(std::ssize(slots), tiling.slots);
    slots.resize(tiling.slots);
    const Sequences sequences{.whole = {}, .slots = slots.data()};
    const Schedule schedule{.heads = tiling.heads, .tiles = tiling.slots, .cohort = 1};

    std::map<std::pair<int, int>, int> tiles;  // By a segment's first row, and head.
    bool has_ended = false;
    for (int ticket = 0; ticket < schedule.items() + 3; ++ticket) {
      const auto work = sequences.assignment<true>(schedule, ticket);
      ASSERT_FALSE(has_ended && work.tiles > 0) << ticket;
      has_ended = work.tiles == 0;
      if (has_ended) continue;
      const RowRange& own = side(work.span, tiling.by_key);
      int& so_far = tiles[{own.begin, work.head}];
      ASSERT_EQ(work.rank, so_far++) << ticket;
      ASSERT_EQ(work.tiles, ceil_div(own.size(), tiling.tile_rows)) << ticket;
    }

    std::map<std::pair<int, int>, int> expected;
    for (const Segment& segment : packed.segments()) {
      const RowRange& own = side(segment.span, tiling.by_key);
      for (int head = 0; head < tiling.heads && own.size() > 0; ++head) {
        expected[{own.begin, head}] = ceil_div(own.size(), tiling.tile_rows);
      }
    }
    ASSERT_EQ(tiles, expected);
  }
}

TEST(Packing, WithoutSlotsTicketsFollowTheSchedule) {
  const Sequences sequences{.whole = Span::of({0, 500, 0}, {0, 70, 0}, {}), .slots = nullptr};
  const Schedule schedule{.heads = 7, .tiles = 4, .cohort = 3, .last_cohort = 2};
  const auto expect_follows = [&](const auto& work, int ticket) {
    ASSERT_EQ(work.tiles, ticket < schedule.items() ? schedule.tiles : 0);
    if (work.tiles == 0) return;
    EXPECT_EQ(work.head, schedule.item(ticket).head);
    EXPECT_EQ(work.rank, schedule.item(ticket).rank);
    EXPECT_EQ(work.fixed_sink, 0);
  };
  for (int ticket = 0; ticket < schedule.items() + 3; ++ticket) {
    expect_follows(sequences.assignment<true>(schedule, ticket), ticket);
    expect_follows(sequences.assignment<false>(schedule, ticket), ticket);
  }
}

}  // namespace
}  // namespace tilewave::attention
