// The experts' sizes, tile order and refusals. Their kernels are tested in test_experts.py.
#include "tilewave/experts.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <set>
#include <tuple>
#include <vector>

#include "experts/tables.h"
#include "support/random.h"
#include "support/refusal.h"

namespace tilewave::experts {
namespace {

// For experts with random numbers of choices. The last group has the totals.
template <class Check>
void for_each_routing(Check check) {
  test::Random random(0);
  for (int trial = 0; trial < 200 && !testing::Test::HasFailure(); ++trial) {
    std::vector<Group> groups;
    Group last{.expert = -1};
    int choices = 0;
    const int most = random.one_of({1, 1, 66, 700, 5000});
    for (int left = random.between(1, 12); left > 0; --left) {
      const int count = random.between(choices == 0 ? 1 : 0, most);
      choices += count;
      groups.push_back(last = next_group(last, count));
    }
    const Routing routing{.tokens = choices, .top_k = 1, .experts = std::ssize(groups)};
    groups.push_back(next_group(last, 0));
    check(routing, groups);
  }
}

TEST(Experts, TheRowsHoldEveryExpertWithItsPadding) {
  int tight = 0;
  for_each_routing([&](const Routing& routing, const std::vector<Group>& groups) {
    EXPECT_LE(groups.back().first_row, routed_rows(routing));
    tight += groups.back().first_row == routed_rows(routing) ? 1 : 0;
  });
  EXPECT_GT(tight, 0);
}

TEST(Experts, TicketsCoverEachRowOfEachColumnPairOnce) {
  constexpr int kColumnPairs = 3;
  for_each_routing([](const Routing& /*routing*/, const std::vector<Group>& groups) {
    std::set<std::tuple<int, int>> blocks;
    for (const Group& group : groups) {
      for (int own = 0; own < group.tiles() * kColumnPairs; ++own) {
        const auto [first, rows, pair] =
            PairOfRows::of((group.first_tile * kColumnPairs) + own, kColumnPairs, group);
        ASSERT_TRUE(first >= group.first_row && first + rows <= group.first_row + group.rows);
        ASSERT_TRUE(pair >= 0 && pair < kColumnPairs);
        for (int row = first; row < first + rows; row += kBlockRows) {
          ASSERT_TRUE(blocks.emplace(row, pair).second);
        }
      }
    }
    EXPECT_EQ(std::ssize(blocks), groups.back().first_row / kBlockRows * kColumnPairs);
  });
}

TEST(Experts, BadArgumentsAreNamed) {
  alignas(16) std::array<std::int32_t, 4> memory{};
  const Routing routing{.tokens = 3, .top_k = 2, .experts = 2, .tables = memory.data()};
  const auto matrix = [&](std::int64_t rows, std::int64_t columns) {
    return MatrixView{memory.data(), DType::kBFloat16, rows, columns, 16};
  };
  EXPECT_TRUE(test::is_refused([] { routed_rows({1, 1, kMaxExperts + 1}); }, {"4097"}));
  EXPECT_TRUE(test::is_refused([] { routing_words({kMaxChoices, 2, 1}); }, {"2^28"}));
  EXPECT_TRUE(test::is_refused([&] { route(nullptr, routing, nullptr); }, {"choices"}));
  EXPECT_TRUE(test::is_refused([&] { gather_rows(matrix(3, 8), matrix(6, 8), routing, nullptr); },
                               {"rows is 6 x 8", "128 rows"}));
  EXPECT_TRUE(test::is_refused(
      [&] {
        grouped_gemm(matrix(128, 8), {matrix(8, 16), 4}, nullptr, matrix(128, 16), routing,
                     nullptr);
      },
      {"weights has a stride of 4"}));
  const float weight = 0;
  EXPECT_TRUE(test::is_refused(
      [&] { gate_forward({matrix(128, 8), &weight, matrix(128, 8)}, {}, routing, nullptr); },
      {"gate_up has 8 columns", "16"}));
}

}  // namespace
}  // namespace tilewave::experts
