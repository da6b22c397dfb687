// The GEMM's tile, and how its operands get from global memory to wgmma.
#pragma once

#include <type_traits>

#include "gemm/arguments.h"
#include "gemm/scheduler/tile_order.h"
#include "sm90/boxes.cuh"
#include "sm90/cluster.cuh"
#include "sm90/global_memory.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::gemm_kernel {

using sm90::kPanelColumns;

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerRows = kGemmTileRows / kConsumers;
inline constexpr int kTileK = kPanelColumns;  // The length of a k-step.

inline CUtensorMap map_of(const MatrixView& view, int box_lines) {
  return is_stored_by_rows(view)
             ? sm90::make_matrix_map(view.data, view.rows, view.columns, view.row_stride, box_lines)
             : sm90::make_matrix_map(view.data, view.columns, view.rows, view.column_stride,
                                     box_lines);
}

// One k-step of `kExtent` rows of a, or columns of b. wgmma reads both K-major and MN-major tiles,
// so nothing is transposed. Each of `kBlocks` blocks loads a share, and multicasts it to them all.
template <class T, int kExtent, bool kKMajor, int kBlocks>
struct OperandTile {
  static constexpr int kShare = kExtent / kBlocks;
  static constexpr int kBoxLines = kKMajor ? kShare : kTileK;
  std::conditional_t<kKMajor, sm90::SharedTile<T, kExtent, kTileK>,
                     sm90::SharedTile<T, kTileK, kExtent>>
      tile;

  __device__ __forceinline__ void load(const CUtensorMap& source, int origin, int k,
                                       sm90::Barrier& filled) {
    const int first = kBlocks == 1 ? 0 : sm90::block_in_cluster() * kShare;
#pragma unroll
    for (int box = 0; box < kShare; box += kKMajor ? kShare : kPanelColumns) {
      const int at = origin + first + box;
      sm90::load_box<kBlocks>(tile.elements + ((first + box) * kTileK), source,
                              kKMajor ? sm90::Corner{k, at} : sm90::Corner{at, k}, filled);
    }
  }

  // As an operand of wgmma, from this row of a or column of b on.
  __device__ __forceinline__ auto from(int first) const {
    if constexpr (kKMajor) {
      return sm90::rows_of</*kInCluster=*/true>(tile, first);
    } else {
      return sm90::columns_of</*kInCluster=*/true>(tile, first);
    }
  }
};

// One a and one b. The blocks of a cluster have their own rows of a, and the same columns of b.
template <class Element, int kTileColumns, bool kAKMajor, bool kBKMajor>
struct Config {
  using T = Element;
  using TileA = OperandTile<T, kGemmTileRows, kAKMajor, 1>;
  using TileB = OperandTile<T, kTileColumns, kBKMajor, kGemmClusterBlocks>;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStageBytes = sizeof(TileA) + sizeof(TileB);

  struct Params {
    CUtensorMap a;
    CUtensorMap b;
  };

  static Params params(const Product& product) {
    return {map_of(product.a, TileA::kBoxLines), map_of(product.b, TileB::kBoxLines)};
  }

  static __device__ __forceinline__ void prefetch(const Params& params) {
    sm90::prefetch(params.a);
    sm90::prefetch(params.b);
  }

  static __device__ __forceinline__ void load(const Params& params, const GemmTile& tile, int step,
                                              TileA& a, TileB& b, sm90::Barrier& filled) {
    a.load(params.a, tile.a_row, step * kTileK, filled);
    b.load(params.b, tile.column_tile * kColumns, step * kTileK, filled);
  }
};

}  // namespace tilewave::gemm_kernel
