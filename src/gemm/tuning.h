// The choice of a GEMM's tile width, its split along k, and its grid.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>

#include "gemm/scheduler/k_split.h"
#include "gemm/scheduler/tile_order.h"

namespace tilewave {

inline constexpr std::array kTileWidths{kWideTileColumns, 224, 192, 160, 128};
inline constexpr int kNarrowTileColumns = kTileWidths.back();
inline constexpr int kStepTerms = 64;  // The length of a k-step.

// With 66 pairs of wide tiles in flight, groups of 8 make them a square. Once a group's rows of `a`
// cannot stay in L2 from wave to wave, 4 is faster: by 1% at 4096 x 12288 x 49152, on H100 and
// H200.
constexpr int group_pairs(std::int64_t k) { return k > 16384 ? 4 : 8; }

constexpr int gemm_clusters(int sms, int free_sms) { return (sms - free_sms) / kGemmClusterBlocks; }

// In a wave, each cluster computes one pair of tiles.
constexpr std::int64_t gemm_waves(std::int64_t pair_rows, std::int64_t n, int tile_columns,
                                  int clusters) {
  return ceil_div(pair_rows * ceil_div(n, tile_columns), clusters);
}

// In percent of a wave of wide tiles. A narrow tile reads more shared memory for each product, and
// one that ends in half a panel loads or stores a whole one.
constexpr int wave_cost(int tile_columns) {
  return 8 + (92 * tile_columns / kWideTileColumns) + (tile_columns % 64 == 0 ? 0 : 4);
}

// For a product in runs, whose time the overlap's planner predicts wave by wave.
constexpr int choose_tile_columns(std::int64_t pair_rows, std::int64_t n, int clusters) {
  return std::ranges::min({kWideTileColumns, kNarrowTileColumns}, {}, [&](int columns) {
    return gemm_waves(pair_rows, n, columns, clusters) * wave_cost(columns);
  });
}

// In percent of a wide tile's k-step. A line that is not aligned to 128 bytes takes TMA longer, and
// the loads of a narrow tile then set the pace.
constexpr int step_cost(const Product& product, int columns) {
  const auto line_cost = [](const MatrixView& view, int tile_offset) {
    const std::int64_t stride = view.row_stride == 1 ? view.column_stride : view.row_stride;
    return stride % 64 == 0 && tile_offset % 64 == 0 ? 26 : 35;
  };
  const int of_b = product.b.row_stride == 1
                       ? columns * line_cost(product.b, 0)
                       : ceil_div(columns, 64) * 64 * line_cost(product.b, columns);
  const int loads = (kGemmTileRows * line_cost(product.a, 0)) + (of_b / kGemmClusterBlocks);
  return std::max(wave_cost(columns), loads / 100);
}

struct Candidate {
  int columns;
  KSplit split;
  std::int64_t cost;  // In percent of a wide tile's k-step.
};

// Cuts each of the last wave's pairs into so many equal parts, each of which gets a cluster. With
// `has_rest`, the clusters that are left over share one more part of each, which is shorter.
constexpr std::optional<Candidate> candidate(int columns, int step_cost, int pairs, int steps,
                                             int clusters, int equal_parts, bool has_rest) {
  // The epilogue, and storing or loading a part's accumulator, in the tile's own k-steps. The wait
  // for the other parts is the same at any width. On 240 random sizes on an H200, the choices
  // by these costs are a mean 1% from the best.
  constexpr int kEpilogueSteps = 1, kPartialSumSteps = 3, kMeetingCost = 350;
  const int parts = equal_parts + (has_rest ? 1 : 0);
  const std::int64_t pair_steps = steps + kEpilogueSteps;
  if (parts == 1) {
    return Candidate{columns, {steps, pairs}, ceil_div(pairs, clusters) * pair_steps * step_cost};
  }
  const int last = pairs % clusters, spare = clusters - (equal_parts * last);
  if (last == 0 || last > KSplit::kMostPairs || spare < (has_rest ? 1 : 0)) return std::nullopt;
  const int turns = has_rest ? ceil_div(last, spare) : 0;
  const auto part_steps = static_cast<int>(
      has_rest ? ceil_div(turns * (pair_steps + kPartialSumSteps), 1 + (turns * equal_parts))
               : ceil_div(steps, equal_parts));
  if (part_steps * (parts - 1) >= steps) return std::nullopt;
  // The part that ends last loads all others, once they are stored. A shorter one is by then.
  const int moves = parts == 2 && has_rest ? 1 : parts;
  const std::int64_t longest = (pairs / clusters * pair_steps) + part_steps + kEpilogueSteps;
  return Candidate{
      columns,
      {steps, pairs - last, last, parts, part_steps},
      (longest * step_cost) + (moves * kPartialSumSteps * wave_cost(columns)) + kMeetingCost};
}

struct Tiling {
  TileOrder order;
  KSplit split{};
  int columns = 0;  // Of a tile.
  int clusters = 0;

  // Each part's accumulators.
  std::size_t partial_sum_bytes() const {
    return sizeof(float) * split.pairs * split.parts * kGemmClusterBlocks * kGemmTileRows * columns;
  }
};

// For checked arguments, and at most so many clusters.
inline Tiling choose_tiling(const Product& product, std::span<const RowRun> runs, int clusters,
                            bool may_split = false, std::span<const int> widths = kTileWidths) {
  constexpr int kMostEqualParts = 8;
  const auto steps = static_cast<int>(ceil_div(product.a.columns, kStepTerms));
  const auto order_of = [&](int columns) {
    const auto column_tiles = static_cast<int>(ceil_div(product.b.columns, columns));
    const int group = group_pairs(product.a.columns);
    return runs.empty() ? TileOrder(product.a.rows, column_tiles, group)
                        : TileOrder(runs, column_tiles, group);
  };
  const auto tiling_of = [&](int columns, const KSplit& split) {
    return Tiling{order_of(columns), split, columns, std::min(clusters, split.tickets())};
  };
  if (!runs.empty()) {
    const int pair_rows = TileOrder(runs, /*column_tiles=*/1, /*group_pairs=*/1).tickets();
    const int columns = choose_tile_columns(pair_rows, product.b.columns, clusters);
    return tiling_of(columns, {steps, order_of(columns).tickets()});
  }
  Candidate best{kWideTileColumns, {}, std::numeric_limits<std::int64_t>::max()};
  for (const int columns : widths) {
    // The subtiles of other widths overlap, so TMA would add some columns twice.
    if (product.adds && product.out.dtype != DType::kFloat32 && columns % 64 != 0) continue;
    const int pairs = pairs_of(static_cast<int>(ceil_div(product.a.rows, kGemmTileRows)),
                               static_cast<int>(ceil_div(product.b.columns, columns)));
    const int most =
        may_split ? std::min(clusters / std::max(pairs % clusters, 1), kMostEqualParts) : 1;
    for (int way = 0; way < (may_split ? 2 * most : 1); ++way) {
      const auto next = candidate(columns, step_cost(product, columns), pairs, steps, clusters,
                                  1 + (way / 2), way % 2 == 1);
      if (next && next->cost < best.cost) best = *next;
    }
  }
  return tiling_of(best.columns, best.split);
}

}  // namespace tilewave
