#include "overlap/bands.h"

#include <algorithm>
#include <numeric>

#include "runtime/integers.h"
#include "runtime/require.h"

namespace tilewave::overlap {
namespace {

constexpr int kMaxCommSms = 64;
constexpr std::int64_t kMaxRows = std::int64_t{1} << 30;

}  // namespace

void check_cap(const char* name, int sms) {
  require(sms >= 2 && sms <= kMaxCommSms && sms % 2 == 0, "overlap: ", name, " is ", sms,
          ", but must be even, from 2 to ", kMaxCommSms);
}

void check_plan(const Plan& plan, std::int64_t length) {
  check_cap("comm_sms", plan.comm_sms);
  if (plan.last_sms != 0) check_cap("last_sms", plan.last_sms);
  require(!plan.band_ends.empty() && plan.band_ends.size() <= kMaxBands, "overlap: the plan has ",
          plan.band_ends.size(), " bands, but must have from 1 to ", kMaxBands);
  std::int64_t previous = 0;
  for (const std::int64_t end : plan.band_ends) {
    require(end > previous && end <= kMaxRows, "overlap: a band runs from row ", previous, " to ",
            end, ", but the ends must rise, to at most 2^30");
    previous = end;
  }
  require(length < 0 || previous == length, "overlap: the plan's bands end at row ", previous,
          ", but must end at ", length);
}

Rows band_of_share(BandEnds ends, int band, std::int64_t length) {
  const auto scaled = [&](std::int64_t row) {
    const std::int64_t cut = row * length / ends.back();
    return cut == length || length == ends.back() ? cut : cut / kGemmTileRows * kGemmTileRows;
  };
  return {band == 0 ? 0 : scaled(ends[band - 1]), scaled(ends[band])};
}

std::vector<Rows> Sharding::pieces(Rows share_rows) const {
  std::vector<Rows> all;
  for (std::int64_t row = share_rows.begin; row < share_rows.end; row = all.back().end) {
    all.push_back({row, std::min(((row / inner) + 1) * inner, share_rows.end)});
  }
  return all;
}

BandedProduct for_all_reduce(BandEnds ends) { return for_reduce_scatter(ends, {1, ends.back()}); }

BandedProduct for_reduce_scatter(BandEnds ends, const Sharding& sharding) {
  BandedProduct banded;
  std::int64_t staged = 0;
  for (int band = 0; band < std::ssize(ends); ++band) {
    banded.needed.push_back(band + 1);
    const std::vector<Rows> pieces = sharding.pieces(band_of_share(ends, band, ends.back()));
    for (int rank = 0; rank < sharding.ranks; ++rank) {
      for (const Rows& piece : pieces) {
        banded.runs.push_back({sharding.whole_row(rank, piece.begin), staged, piece.count(), band});
        staged += piece.count();
      }
    }
  }
  return banded;
}

BandedProduct for_all_to_all(BandEnds ends, std::span<const std::int64_t> send_rows) {
  const std::int64_t rows = std::reduce(send_rows.begin(), send_rows.end());
  std::vector<bool> is_taken(ceil_div(rows, kGemmTileRows));
  BandedProduct banded;
  std::vector<RowRun>& runs = banded.runs;
  const auto bands_so_far = [&] { return runs.empty() ? 0 : runs.back().band + 1; };

  for (int band = 0; band < std::ssize(ends); ++band) {
    const int run_band = bands_so_far();
    std::int64_t share_begin = 0;
    for (const std::int64_t length : send_rows) {
      const Rows part = band_of_share(ends, band, length);
      const std::int64_t end = part.count() > 0 ? share_begin + part.end : 0;
      for (auto tile = (share_begin + part.begin) / kGemmTileRows; tile * kGemmTileRows < end;
           ++tile) {
        if (is_taken[tile]) continue;
        is_taken[tile] = true;
        const std::int64_t row = tile * kGemmTileRows;
        if (bands_so_far() == run_band || runs.back().a_row + runs.back().rows != row) {
          runs.push_back({row, row, 0, run_band});
        }
        runs.back().rows += std::min<std::int64_t>(kGemmTileRows, rows - row);
      }
      share_begin += length;
    }
    banded.needed.push_back(bands_so_far());
  }
  return banded;
}

std::vector<RowRun> own_runs(const Sharding& sharding, int rank, std::int64_t share_length) {
  std::vector<RowRun> runs;
  for (const Rows& piece : sharding.pieces({0, share_length})) {
    runs.push_back({piece.begin, sharding.whole_row(rank, piece.begin), piece.count(), 0});
  }
  return runs;
}

std::vector<RowRun> gathered_runs(const Sharding& sharding, int rank, Rows share_rows,
                                  bool by_band) {
  std::vector<RowRun> runs;
  for (const Rows& piece : sharding.pieces(share_rows)) {
    for (int peer = 0; peer < sharding.ranks; ++peer) {
      const std::int64_t row = sharding.whole_row(peer, piece.begin);
      const std::int64_t staged = (share_rows.begin * sharding.ranks) +
                                  (peer * share_rows.count()) + (piece.begin - share_rows.begin);
      if (peer != rank) runs.push_back({by_band ? staged : row, row, piece.count(), 0});
    }
  }
  return runs;
}

}  // namespace tilewave::overlap
