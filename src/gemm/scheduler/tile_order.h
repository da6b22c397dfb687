// The order in which a GEMM's tiles are handed out.
//
// A cluster computes a pair of tiles: two tiles of rows, in the same columns. A ticket is a pair's
// index in the order. Bands come one after another. Each is rasterised in groups of a few rows of
// pairs, column by column, so that the pairs in flight share their operands in L2.
//
// An odd row of tiles would leave every second block idle. Unless runs are given, the pairs of
// that row are neighbours in the row instead.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/integers.h"
#include "tilewave/gemm.h"

namespace tilewave {

inline constexpr int kGemmClusterBlocks = 2;
inline constexpr int kNoTile = -1;  // In place of a band. No other band is negative.

struct GemmTile {
  int a_row;
  int out_row;
  int rows;  // 0 in the idle half of a pair, whose tile may lie outside the output.
  int column_tile;
  int band;
  int matrix = 0;              // Which one, where b or the output is a stack of matrices.
  bool is_in_odd_row = false;  // The other block then has the same rows, and other columns.
};

// What a block computes at a time: a tile's sum over some k-steps, or over all.
struct TileWork {
  GemmTile tile;
  int first_step;
  int steps;
  int part;  // As KSplit::Part::index.
};

// How values of the counter become tickets. A cluster draws once for each pair that it computes.
struct Tickets {
  int count;
  // Whether it also draws its first ticket, which is otherwise its own index. A draw takes about
  // 1 us, so only a GEMM that signals pays for that.
  bool draws_first;

  // By all clusters of a grid of so many blocks. The last draw wraps the counter back to 0.
  TILEWAVE_HOST_DEVICE int draws(int blocks) const {
    return count + (draws_first ? blocks / kGemmClusterBlocks : 0);
  }
  TILEWAVE_HOST_DEVICE int of_draw(int drawn, int blocks) const {
    return drawn + (draws_first ? 0 : blocks / kGemmClusterBlocks);
  }
};

// The fewest that hold so many tiles.
TILEWAVE_HOST_DEVICE constexpr int pairs_of(int row_tiles, int column_tiles) {
  return (row_tiles / kGemmClusterBlocks * column_tiles) +
         (row_tiles % kGemmClusterBlocks * ceil_div(column_tiles, kGemmClusterBlocks));
}

struct TileOrder {
  struct Run {
    int a_row;
    int out_row;
    int rows;
    int first_tile_row;  // Each band starts at an even one.
  };

  int column_tiles = 0;
  int group_pairs = 0;  // The height of a group, in pairs.
  int band_count = 0;
  int run_count = 0;
  int saved_pairs = 0;  // By pairing the tiles of an odd row with each other.
  int first_pair_row[kMaxBands + 1] = {};
  Run runs[kMaxRowRuns] = {};

  TileOrder() = default;
  TileOrder(std::span<const RowRun> row_runs, int column_tiles, int group_pairs)
      : column_tiles(column_tiles), group_pairs(group_pairs) {
    int tile_row = 0;
    for (const RowRun& run : row_runs) {
      if (run.band == band_count) tile_row = kGemmClusterBlocks * first_pair_row[band_count++];
      const int rows = static_cast<int>(run.rows);
      runs[run_count++] = {static_cast<int>(run.a_row), static_cast<int>(run.out_row), rows,
                           tile_row};
      tile_row += ceil_div(rows, kGemmTileRows);
      first_pair_row[band_count] = ceil_div(tile_row, kGemmClusterBlocks);
    }
  }

  // Of a whole product, as one run.
  TileOrder(std::int64_t rows, int column_tiles, int group_pairs)
      : TileOrder(std::array{RowRun{.rows = rows}}, column_tiles, group_pairs) {
    saved_pairs =
        tickets() - pairs_of(static_cast<int>(ceil_div(rows, kGemmTileRows)), column_tiles);
  }

  TILEWAVE_HOST_DEVICE int tickets() const {
    return (first_pair_row[band_count] * column_tiles) - saved_pairs;
  }
  TILEWAVE_HOST_DEVICE int tickets_in(int band) const {
    return ((first_pair_row[band + 1] - first_pair_row[band]) * column_tiles) - saved_pairs;
  }

  TILEWAVE_HOST_DEVICE GemmTile tile(int ticket, int block_in_cluster) const {
    int band = 0;
    while (ticket >= first_pair_row[band + 1] * column_tiles) ++band;
    const int in_band = ticket - (first_pair_row[band] * column_tiles);
    const int group = in_band / (group_pairs * column_tiles);
    int in_group = in_band % (group_pairs * column_tiles);
    const int top = first_pair_row[band] + (group * group_pairs);
    const int height = smaller(group_pairs, first_pair_row[band + 1] - top);

    // Every second column has no pair in an odd row: its tile goes with the column before it.
    const bool has_odd_row = saved_pairs > 0 && top + height == first_pair_row[band + 1];
    if (has_odd_row) in_group += in_group / ((2 * height) - 1);
    const bool is_in_odd_row = has_odd_row && in_group % height == height - 1;
    const int column = (in_group / height) + (is_in_odd_row ? block_in_cluster : 0);
    const int tile_row =
        (kGemmClusterBlocks * (top + (in_group % height))) + (is_in_odd_row ? 0 : block_in_cluster);

    // Each group starts at the columns where the one before it ended.
    const bool is_idle = column == column_tiles;
    const int column_tile = (band + group) % 2 == 0 || is_idle ? column : column_tiles - 1 - column;
    const Run& run = run_of(tile_row);
    const int offset = (tile_row - run.first_tile_row) * kGemmTileRows;
    return {.a_row = run.a_row + offset,
            .out_row = run.out_row + offset,
            .rows = is_idle ? 0 : larger(smaller(run.rows - offset, kGemmTileRows), 0),
            .column_tile = column_tile,
            .band = band,
            .is_in_odd_row = is_in_odd_row};
  }

 private:
  TILEWAVE_HOST_DEVICE const Run& run_of(int tile_row) const {
    int low = 0;
    for (int high = run_count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (runs[middle].first_tile_row <= tile_row) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return runs[low];
  }
};

}  // namespace tilewave
