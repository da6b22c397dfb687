// The GEMM's tile, and how its operands get from global memory to wgmma.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gemm/arguments.h"
#include "gemm/tuning.h"
#include "sm90/boxes.cuh"
#include "sm90/cluster.cuh"
#include "sm90/global_memory.cuh"
#include "sm90/wgmma.cuh"

namespace tilewave::gemm_kernel {

using sm90::kPanelColumns;

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerRows = kGemmTileRows / kConsumers;
inline constexpr int kTileK = kStepTerms;
static_assert(kTileK == kPanelColumns);

// The first of the warp's 16 rows among its consumer's.
__device__ __forceinline__ int warp_row() { return static_cast<int>(threadIdx.x / 32 % 4 * 16); }

// A matrix, or a stack of them.
struct Operand {
  MatrixView first;
  std::int64_t count = 1;
  std::int64_t stride = 0;

  sm90::MatrixMap map(int box_lines) const {
    const bool by_rows = is_stored_by_rows(first);
    return sm90::make_matrix_map(
        {.data = first.data,
         .dtype = first.dtype,
         .sizes = {1, count, by_rows ? first.rows : first.columns,
                   by_rows ? first.columns : first.rows},
         .strides = {0, stride, by_rows ? first.row_stride : first.column_stride, 1}},
        box_lines);
  }
};

// One k-step of `kExtent` rows of a, or columns of b. wgmma reads both K-major and MN-major tiles,
// so nothing is transposed. Each of `kBlocks` blocks loads a share, and multicasts it to them all.
template <class T, int kExtent, bool kKMajor, int kBlocks>
struct OperandTile {
  // A share is whole panels if it can be, and else some lines of each.
  static constexpr int kPanels = kKMajor ? 1 : ceil_div(kExtent, kPanelColumns);
  static constexpr bool kSharesPanels = kPanels % kBlocks == 0;
  static constexpr int kLines = kKMajor ? kExtent : kTileK;
  static constexpr int kBoxLines = kSharesPanels ? kLines : kLines / kBlocks;
  std::conditional_t<kKMajor, sm90::SharedTile<T, kExtent, kTileK>,
                     sm90::SharedTile<T, kTileK, kExtent>>
      tile;

  // With `is_alone`, the other blocks need another tile, and this one loads every share for itself.
  __device__ __forceinline__ void load(const sm90::MatrixMap& source, int matrix, int origin, int k,
                                       sm90::Barrier& filled, bool is_alone) {
    if (kBlocks > 1 && !is_alone) {
      return load_share<kBlocks>(sm90::block_in_cluster(), source, matrix, origin, k, filled);
    }
#pragma unroll
    for (int share = 0; share < kBlocks; ++share)
      load_share<1>(share, source, matrix, origin, k, filled);
  }

  template <int kReceivers>
  __device__ __forceinline__ void load_share(int share, const sm90::MatrixMap& source, int matrix,
                                             int origin, int k, sm90::Barrier& filled) {
    constexpr int kBoxes = kSharesPanels ? kPanels / kBlocks : kPanels;
    const int line = kSharesPanels ? 0 : share * kBoxLines;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column = ((kSharesPanels ? share * kBoxes : 0) + box) * kPanelColumns;
      sm90::load_box<kReceivers>(tile.elements + (column * kLines) + (line * kPanelColumns), source,
                                 kKMajor ? sm90::Corner{k, origin + line, matrix}
                                         : sm90::Corner{origin + column, k + line, matrix},
                                 filled);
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

// The operand of which both blocks of a cluster need the same tile. An odd row always shares `a`.
enum class Shares : bool { kA, kB };

// One a and one b.
template <class Element, int kTileColumns, bool kAKMajor, bool kBKMajor,
          Shares kShares = Shares::kB>
struct Config {
  using T = Element;
  using TileA = OperandTile<T, kGemmTileRows, kAKMajor, kGemmClusterBlocks>;
  using TileB =
      OperandTile<T, kTileColumns, kBKMajor, kShares == Shares::kB ? kGemmClusterBlocks : 1>;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kStageBytes = sizeof(TileA) + sizeof(TileB);

  struct Params {
    sm90::MatrixMap a;
    sm90::MatrixMap b;
  };

  static Params params(const Operand& a, const Operand& b) {
    return {a.map(TileA::kBoxLines), b.map(TileB::kBoxLines)};
  }

  static __device__ __forceinline__ void prefetch(const Params& params) {
    sm90::prefetch(params.a.map);
    sm90::prefetch(params.b.map);
  }

  static __device__ __forceinline__ void load(const Params& params, const GemmTile& tile, int step,
                                              TileA& a, TileB& b, sm90::Barrier& filled) {
    const bool shares_a = kShares == Shares::kA || tile.is_in_odd_row;
    a.load(params.a, 0, tile.a_row, step * kTileK, filled, /*is_alone=*/!shares_a);
    b.load(params.b, tile.matrix, tile.column_tile * kColumns, step * kTileK, filled,
           /*is_alone=*/shares_a);
  }
};

}  // namespace tilewave::gemm_kernel
