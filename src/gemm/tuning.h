// The choice of a GEMM's tile width and grid.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "gemm/scheduler/tile_order.h"

namespace tilewave {

inline constexpr int kNarrowTileColumns = 128;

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

// In percent of a wave of wide tiles. A narrow tile reads more shared memory for each product.
constexpr int wave_cost(int tile_columns) { return tile_columns == kWideTileColumns ? 100 : 60; }

constexpr int choose_tile_columns(std::int64_t pair_rows, std::int64_t n, int clusters) {
  const auto cost = [&](int columns) {
    return gemm_waves(pair_rows, n, columns, clusters) * wave_cost(columns);
  };
  return cost(kNarrowTileColumns) < cost(kWideTileColumns) ? kNarrowTileColumns : kWideTileColumns;
}

struct Tiling {
  TileOrder order;
  int columns = 0;  // Of a tile.
  int clusters = 0;
};

// For checked arguments, and at most so many clusters.
inline Tiling choose_tiling(const Product& product, std::span<const RowRun> runs, int clusters) {
  const RowRun all{.rows = product.a.rows};
  Tiling tiling{{runs.empty() ? std::span(&all, 1) : runs, 1, group_pairs(product.a.columns)}};
  const int pair_rows = tiling.order.tickets();  // It has one column of tiles so far.
  tiling.columns = choose_tile_columns(pair_rows, product.b.columns, clusters);
  tiling.order.column_tiles = static_cast<int>(ceil_div(product.b.columns, tiling.columns));
  tiling.clusters = std::min(clusters, tiling.order.tickets());
  return tiling;
}

}  // namespace tilewave
