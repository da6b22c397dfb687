// Which rows each band computes and moves.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tilewave/gemm.h"
#include "tilewave/plan.h"

namespace tilewave::overlap {

using BandEnds = std::span<const std::int64_t>;

struct Rows {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t count() const { return end - begin; }
};

// Throws std::invalid_argument unless NCCL can be held to so many SMs.
void check_cap(const char* name, int sms);

// Throws std::invalid_argument unless the plan is well formed and, if `length` is not negative, its
// bands end there.
void check_plan(const Plan& plan, std::int64_t length);

// A band's part of a share of `length` rows. Sender and receiver both know that length. If it
// is not the plan's, it is cut in proportion at whole tiles, so a small share is a single message.
Rows band_of_share(BandEnds ends, int band, std::int64_t length);

// Rows laid out as [outer, ranks, inner], of which a rank's share is [outer, inner].
struct Sharding {
  int ranks = 1;
  std::int64_t inner = 0;

  std::int64_t whole_row(int rank, std::int64_t share_row) const {
    return (((share_row / inner * ranks) + rank) * inner) + (share_row % inner);
  }

  // Cuts rows of a share wherever they stop being consecutive in the whole.
  std::vector<Rows> pieces(Rows share_rows) const;
};

// A product that is followed by its collective.
struct BandedProduct {
  std::vector<RowRun> runs;
  // For each band of the plan: how many of the runs' bands must be finished before it is sent.
  std::vector<int> needed;
};

BandedProduct for_all_reduce(BandEnds ends);

// Band [a, b) is staged as [ranks, b - a] rows from row ranks x a, which is how NCCL wants it.
BandedProduct for_reduce_scatter(BandEnds ends, const Sharding& sharding);

// Rows stay where they are. Shares start anywhere, so a tile runs in the first band that needs it.
BandedProduct for_all_to_all(BandEnds ends, std::span<const std::int64_t> send_rows);

// For an all-gather: a rank's own rows, from its share, and the other ranks', from the whole.
std::vector<RowRun> own_runs(const Sharding& sharding, int rank, std::int64_t share_length);
// With `by_band`, those of band [a, b) lie as [ranks, b - a] rows from row ranks x a.
std::vector<RowRun> gathered_runs(const Sharding& sharding, int rank, Rows share_rows,
                                  bool by_band = false);

}  // namespace tilewave::overlap
