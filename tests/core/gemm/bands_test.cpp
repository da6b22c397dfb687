// Follows each row through the product and its collective, for 1 to 8 ranks.
#include "overlap/bands.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <set>
#include <vector>

#include "gemm/arguments.h"
#include "gemm/scheduler/tile_order.h"
#include "overlap/transfer.h"
#include "support/random.h"
#include "support/refusal.h"

namespace tilewave::overlap {
namespace {

using Numbers = std::vector<std::int64_t>;
using test::is_refused;

alignas(16) std::array<char, 16> memory;

MatrixView dense(std::int64_t rows, std::int64_t columns = 8, DType dtype = DType::kBFloat16) {
  return {memory.data(), dtype, rows, columns, columns, 1};
}

struct Case {
  int ranks;
  int outer;
  int inner;
  Numbers ends;

  int length() const { return outer * inner; }
  int bands() const { return static_cast<int>(ends.size()); }
  int most_runs() const { return ranks * (outer + bands() - 1); }
  Sharding sharding() const { return {ranks, inner}; }
  Rows band(int index) const { return {index == 0 ? 0 : ends[index - 1], ends[index]}; }

  // The rows of [outer, ranks, inner] that are this rank's.
  Numbers share(int rank) const {
    Numbers rows;
    for (int row = 0; row < ranks * length(); ++row) {
      if (row / inner % ranks == rank) rows.push_back(row);
    }
    return rows;
  }
};

template <class Check>
void for_each_case(Check check) {
  for (int seed = 0; seed < 400 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    test::Random random(seed);
    Case c{1 + (seed % 8), random.one_of({1, 1, 2, 5}), random.length(random.one_of({20, 400}))};
    std::set<std::int64_t> ends{c.length()};
    for (int cuts = random.between(0, std::min(kMaxBands - 1, (kMaxRowRuns / c.ranks) - c.outer));
         cuts > 0; --cuts) {
      ends.insert(random.between(1, c.length()));
    }
    c.ends.assign(ends.begin(), ends.end());
    check(c, random);
  }
}

// What the kernel leaves in one row of its result.
struct Stored {
  std::int64_t a_row = -1;
  int band = -1;
};

void store(const std::vector<RowRun>& runs, std::int64_t a_rows, std::vector<Stored>& out) {
  if (runs.empty()) return;
  check_gemm({dense(a_rows), dense(8), dense(std::ssize(out))}, {.runs = runs});
  for (const RowRun& run : runs) {
    for (int row = 0; row < run.rows; ++row) {
      ASSERT_EQ(out[run.out_row + row].a_row, -1) << "stored twice: " << run.out_row + row;
      out[run.out_row + row] = {run.a_row + row, run.band};
    }
  }
}

std::vector<Stored> product_of(const BandedProduct& banded, std::int64_t rows) {
  std::vector<Stored> out(rows);
  store(banded.runs, rows, out);
  // A wait for a band that the product lacks would never end.
  EXPECT_TRUE(std::ranges::is_sorted(banded.needed));
  EXPECT_EQ(banded.needed.back(), banded.runs.empty() ? 0 : banded.runs.back().band + 1);
  return out;
}

TEST(Bands, AllReduceFinishesEachBandInPlace) {
  for_each_case([](const Case& c, test::Random& /*random*/) {
    const BandedProduct banded = for_all_reduce(c.ends);
    ASSERT_EQ(std::ssize(banded.runs), c.bands());
    const std::vector<Stored> out = product_of(banded, c.length());
    for (int band = 0; band < c.bands(); ++band) {
      for (auto row = c.band(band).begin; row < c.band(band).end; ++row) {
        ASSERT_EQ(out[row].a_row, row);
        ASSERT_EQ(out[row].band + 1, banded.needed.at(band));
      }
    }
  });
}

// ncclReduceScatter gives rank r the r-th of equal blocks.
TEST(Bands, ReduceScatterStagesEachRanksRowsWhereNcclTakesThem) {
  for_each_case([](const Case& c, test::Random& /*random*/) {
    const BandedProduct banded = for_reduce_scatter(c.ends, c.sharding());
    ASSERT_LE(std::ssize(banded.runs), c.most_runs());
    const std::vector<Stored> staging = product_of(banded, c.ranks * c.length());
    for (int rank = 0; rank < c.ranks; ++rank) {
      Numbers received;
      for (int band = 0; band < c.bands(); ++band) {
        const Rows rows = c.band(band);
        for (int row = 0; row < rows.count(); ++row) {
          const Stored& stored = staging[(c.ranks * rows.begin) + (rank * rows.count()) + row];
          ASSERT_EQ(stored.band + 1, banded.needed.at(band));
          received.push_back(stored.a_row);
        }
      }
      ASSERT_EQ(received, c.share(rank));
    }
  });
}

TEST(Bands, AllToAllFinishesEachRowBeforeItIsSentAndNoTileEarly) {
  int empty_products = 0;
  for_each_case([&](const Case& c, test::Random& random) {
    Numbers shares(c.ranks, c.length());
    if (random.between(0, 3) > 0) {
      for (auto& share : shares) share = random.one_of({0, 0, 1, 128, random.length(2000)});
    }
    const std::int64_t rows = std::reduce(shares.begin(), shares.end());
    empty_products += rows == 0 ? 1 : 0;
    const BandedProduct banded = for_all_to_all(c.ends, shares);
    ASSERT_LE(std::ssize(banded.runs), c.ranks * c.bands());
    const std::vector<Stored> staging = product_of(banded, rows);
    std::int64_t sent = 0;
    for (int band = 0; band < c.bands(); ++band) {
      std::set<std::int64_t> tiles;
      std::int64_t first = 0;
      for (const std::int64_t share : shares) {
        const Rows part = band_of_share(c.ends, band, share);
        for (auto row = first + part.begin; row < first + part.end; ++row, ++sent) {
          ASSERT_EQ(staging[row].a_row, row);
          ASSERT_LT(staging[row].band, banded.needed.at(band));
          tiles.insert(row / kGemmTileRows);
        }
        first += share;
      }
      const int earlier = band == 0 ? 0 : banded.needed[band - 1];
      for (int row = 0; row < rows; row += kGemmTileRows) {
        const bool is_new = staging[row].band >= earlier && staging[row].band < banded.needed[band];
        ASSERT_TRUE(!is_new || tiles.contains(row / kGemmTileRows)) << row;
      }
    }
    EXPECT_EQ(sent, rows);
  });
  EXPECT_GT(empty_products, 0);
}

// Both ends of a message know only the plan and the share's length.
TEST(Bands, SlicesCoverAShareOfAnyLengthInThePlansProportions) {
  for_each_case([](const Case& c, test::Random& random) {
    for (const int length : {0, 1, random.length(5000), c.length(), 1 << 30}) {
      std::int64_t end = 0;
      for (int band = 0; band < c.bands(); ++band) {
        const Rows part = band_of_share(c.ends, band, length);
        ASSERT_EQ(part.begin, end);
        ASSERT_GE(part.count(), 0);
        end = part.end;
        const std::int64_t exact = c.ends[band] * length / c.length();
        const bool is_kept = exact == length || length == c.length();
        ASSERT_EQ(end, is_kept ? exact : exact - (exact % kGemmTileRows));
      }
      ASSERT_EQ(end, length);
    }
  });
}

TEST(Bands, PiecesAreTheLongestThatStayConsecutive) {
  for_each_case([](const Case& c, test::Random& random) {
    const int rank = random.between(0, c.ranks - 1);
    const Numbers share = c.share(rank);
    for (int band = 0; band < c.bands(); ++band) {
      std::int64_t row = c.band(band).begin;
      for (const Rows& piece : c.sharding().pieces(c.band(band))) {
        ASSERT_EQ(piece.begin, row);
        for (auto whole = c.sharding().whole_row(rank, row); row < piece.end; ++row, ++whole) {
          ASSERT_EQ(share[row], whole);
        }
        ASSERT_TRUE(row == c.ends[band] || row % c.inner == 0);
      }
      ASSERT_EQ(row, c.ends[band]);
    }
  });
}

TEST(Bands, AllGatherComputesOwnRowsFirstAndOthersAsTheyArrive) {
  for_each_case([](const Case& c, test::Random& random) {
    const int rank = random.between(0, c.ranks - 1);
    std::vector<Stored> out(c.ranks * c.length());
    store(own_runs(c.sharding(), rank, c.length()), c.length(), out);
    const Numbers own = c.share(rank);
    for (int row = 0; row < c.length(); ++row) ASSERT_EQ(out[own[row]].a_row, row);

    for (int band = 0; band < c.bands(); ++band) {
      const std::vector<RowRun> runs = gathered_runs(c.sharding(), rank, c.band(band));
      ASSERT_LE(std::ssize(runs), c.most_runs());
      store(runs, std::ssize(out), out);
      for (int peer = 0; peer < c.ranks; ++peer) {
        if (peer == rank) continue;
        const Numbers share = c.share(peer);
        for (int row = 0; row < c.length(); ++row) {
          ASSERT_EQ(out[share[row]].a_row, row < c.ends[band] ? share[row] : -1);
        }
      }
    }
  });
}

TEST(Bands, AllGatherFindsRowsWhereNcclsOwnLeavesThem) {
  for_each_case([](const Case& c, test::Random& random) {
    const int rank = random.between(0, c.ranks - 1);
    std::vector<Stored> out(c.ranks * c.length());
    std::int64_t staged = 0;  // NCCL fills staging band by band, and in a band rank by rank.
    for (int band = 0; band < c.bands(); ++band) {
      const Rows rows = c.band(band);
      store(gathered_runs(c.sharding(), rank, rows, /*by_band=*/true), std::ssize(out), out);
      for (int peer = 0; peer < c.ranks; ++peer) {
        const Numbers share = c.share(peer);
        for (std::int64_t row = rows.begin; row < rows.end; ++row, ++staged) {
          ASSERT_EQ(out[share[row]].a_row, peer == rank ? -1 : staged);
        }
      }
    }
  });
}

TEST(Bands, APlanMustBeWellFormed) {
  const auto checking = [](const Plan& plan, int length = -1) {
    return [=] { check_plan(plan, length); };
  };
  Numbers ends(kMaxBands);
  std::iota(ends.begin(), ends.end(), 1);
  EXPECT_NO_THROW(check_plan({2, ends}, kMaxBands));
  EXPECT_NO_THROW(check_plan({64, {1 << 30}}, -1));
  EXPECT_TRUE(is_refused(checking({8, ends}, 20), {"overlap: ", "row 16", "must end at 20"}));
  ends.push_back(17);
  EXPECT_TRUE(is_refused(checking({8, ends}), {"17 bands", "from 1 to 16"}));
  EXPECT_TRUE(is_refused(checking({8, {}}), {"0 bands"}));
  for (const int comm_sms : {-2, 0, 7, 66}) {
    EXPECT_TRUE(is_refused(checking({comm_sms, {1}}), {"comm_sms", "even, from 2 to 64"}));
  }
  for (const Numbers& bad : {Numbers{0, 5}, {5, 5}, {5, 3}, {(1 << 30) + 1}}) {
    EXPECT_TRUE(is_refused(checking({8, bad}), {"must rise"}));
  }
}

// Of four ranks.
auto transfer(Collective collective, const MatrixView& source, const MatrixView& target,
              int outer = 1, const Numbers& sent = {}, const Numbers& received = {}) {
  return [=] { return Transfer(collective, source, target, 4, outer, sent, received); };
}

TEST(Transfer, KnowsTheRowsThatAPlanCuts) {
  using enum Collective;
  EXPECT_EQ(transfer(kAllReduce, dense(25), dense(25))().length(), 25);
  EXPECT_EQ(transfer(kAllGather, dense(6), dense(24))().length(), 6);
  const Transfer scatter = transfer(kReduceScatter, dense(24), dense(6), 3)();
  EXPECT_EQ(scatter.length(), 6);
  EXPECT_EQ(scatter.sharding().inner, 2);
  const Transfer even = transfer(kAllToAll, dense(24), dense(24))();
  EXPECT_EQ(even.length(), 6);
  EXPECT_TRUE(std::ranges::equal(even.send_rows(), Numbers(4, 6)));

  MatrixView nothing = dense(0);
  nothing.data = nullptr;
  EXPECT_EQ(transfer(kAllToAll, nothing, dense(3), 1, {0, 0, 0, 0}, {0, 1, 0, 2})().length(), -1);
}

TEST(Transfer, MatricesAreDenseAndAlike) {
  const auto between = [](const MatrixView& source, const MatrixView& target) {
    return transfer(Collective::kAllReduce, source, target);
  };
  MatrixView view = dense(4);
  view.row_stride = 16;
  EXPECT_TRUE(is_refused(between(view, dense(4)), {"overlap: ", "source", "16 and 1", "dense"}));
  view = dense(4);
  view.data = nullptr;
  EXPECT_TRUE(is_refused(between(dense(4), view), {"target", "dense"}));
  EXPECT_TRUE(is_refused(between(dense(4), dense(4, 16)), {"8 columns", "target 16"}));
  EXPECT_TRUE(is_refused(between(dense(4), dense(4, 8, DType::kFloat16)), {"8 of float16"}));
  view = dense(4, 8, DType::kFloat32);
  EXPECT_TRUE(is_refused(between(view, view), {"float32"}));
}

TEST(Transfer, RowsDivideAmongTheRanks) {
  using enum Collective;
  for (const Collective collective : {kReduceScatter, kAllToAll}) {
    EXPECT_TRUE(
        is_refused(transfer(collective, dense(25), dense(6)), {"25 rows", "multiple of 4"}));
  }
  EXPECT_TRUE(is_refused(transfer(kAllReduce, dense(0), dense(0)), {"0 rows", "positive"}));
  EXPECT_TRUE(is_refused(transfer(kAllReduce, dense(8), dense(2)), {"2 rows", "must have 8"}));
  EXPECT_TRUE(is_refused(transfer(kReduceScatter, dense(8), dense(8)), {"must have 2"}));
  EXPECT_TRUE(is_refused(transfer(kAllToAll, dense(8), dense(2)), {"must have 8"}));
  EXPECT_TRUE(is_refused(transfer(kAllGather, dense(8), dense(8)), {"must have 32"}));
  for (const int outer : {-1, 0, 3, 256}) {
    EXPECT_TRUE(is_refused(transfer(kAllGather, dense(256), dense(1024), outer), {"outer", "256"}));
  }
}

TEST(Transfer, UnevenSharesAddUp) {
  const auto sharing = [](const Numbers& sent, const Numbers& received) {
    return transfer(Collective::kAllToAll, dense(10), dense(4), 1, sent, received);
  };
  const Numbers ones(4, 1);
  EXPECT_TRUE(is_refused(sharing({5, 5}, ones), {"send_rows has 2 entries", "4 ranks"}));
  EXPECT_TRUE(is_refused(sharing({1, 2, 3, 4}, {}), {"receive_rows has 0 entries"}));
  EXPECT_TRUE(is_refused(sharing({1, -1, 5, 5}, ones), {"send_rows", "entry of -1"}));
  EXPECT_TRUE(is_refused(sharing({1, 11, 0, 0}, ones), {"send_rows", "entry of 11"}));
  EXPECT_TRUE(is_refused(sharing(ones, ones), {"send_rows adds up to 4", "10 rows"}));
  EXPECT_TRUE(is_refused(sharing({1, 2, 3, 4}, {1, 2, 3, 4}), {"receive_rows adds up to 10"}));
}

}  // namespace
}  // namespace tilewave::overlap
