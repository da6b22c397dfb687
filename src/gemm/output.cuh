// The way of results from a warpgroup's registers to global memory, and the signal behind them.
//
// A computing warpgroup puts 64 x 128 pieces in its outbox and goes on. A warp of its own stores
// them, and is the only one that waits for global memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/atomic>

#include "gemm/tile_order.h"
#include "sm90/atomics.cuh"
#include "sm90/boxes.cuh"
#include "sm90/tiles.cuh"

namespace tilewave::gemm_kernel {

inline constexpr int kComputingGroups = 2;
inline constexpr int kPieceRows = kGemmTileRows / kComputingGroups;
inline constexpr int kPiecePanels = 2;
inline constexpr int kPieceColumns = kPiecePanels * sm90::kPanelColumns;

struct Output {
  CUtensorMap map;
  std::uint16_t* data;
  std::int64_t row_stride;
  int rows;
  int columns;
  BandSignals signals;
  unsigned delay_ns;
};

struct Piece {
  int row;
  int column;
  int rows;  // May be 0 or less.
  int band;  // Negative after the last piece.
  bool ends_tile;
};

template <class T>
using PieceTile = sm90::SharedTile<T, kPieceRows, kPieceColumns>;

struct Outbox {
  sm90::Pipe<1> pipe;
  Piece piece;

  __device__ __forceinline__ void init() { pipe.init(sm90::kWarpgroupThreads / 32, 1); }

  // Each warp of the group calls this, and `write` fills in the warp's rows.
  template <class Write>
  __device__ __forceinline__ void put(sm90::Stage<1>& turn, const Piece& next, Write write) {
    sm90::Barrier& filled = pipe.claim(turn);
    write();
    if (threadIdx.x % sm90::kWarpgroupThreads == 0) piece = next;
    sm90::publish_shared_writes();
    filled.arrive_as_warp();
    turn.advance();
  }
};

// For a piece that ends inside the matrix, where TMA would not clip it.
template <class T>
__device__ __forceinline__ void store_by_lanes(const Output& out, const Piece& piece,
                                               const PieceTile<T>& tile) {
  constexpr int kLanesPerRow = kPieceColumns / 8;
  const int column = sm90::lane_index() % kLanesPerRow * 8;
  if (piece.column + column >= out.columns) return;
  const auto* bytes = reinterpret_cast<const char*>(tile.elements);
#pragma unroll 1
  for (int row = sm90::lane_index() / kLanesPerRow; row < piece.rows; row += 32 / kLanesPerRow) {
    *reinterpret_cast<uint4*>(out.data + ((piece.row + row) * out.row_stride) + piece.column +
                              column) =
        *reinterpret_cast<const uint4*>(bytes + sm90::tile_offset_bytes(kPieceRows, row, column));
  }
}

// The counter chains every tile's stores to the thread that completes the band. NCCL's kernels run
// in another memory synchronisation domain, so the flag needs system scope.
__device__ __forceinline__ void count_towards_band(const BandSignals& signals, int band,
                                                   unsigned total) {
  cuda::atomic_ref<std::uint32_t, cuda::thread_scope_device> counter(signals.counters[band]);
  if (counter.fetch_add(1, cuda::memory_order_acq_rel) + 1 != total) return;
  counter.store(0, cuda::memory_order_relaxed);
  cuda::atomic_ref<std::uint32_t, cuda::thread_scope_system>(signals.flags[band])
      .store(signals.value, cuda::memory_order_release);
}

template <class T>
__device__ __forceinline__ void store_pieces(const Output& out, const TileOrder& order,
                                             Outbox& outbox, const PieceTile<T>& tile) {
  const bool leads = sm90::lane_index() == 0;
  for (sm90::Stage<1> turn;; turn.advance()) {
    outbox.pipe.wait(turn);
    const Piece piece = outbox.piece;
    if (piece.band < 0) return;

    if (out.delay_ns > 0) __nanosleep(out.delay_ns);
    if (piece.rows < kPieceRows && piece.row + piece.rows < out.rows) {
      store_by_lanes(out, piece, tile);
    } else if (leads && piece.rows > 0) {
#pragma unroll
      for (int column = 0; column < kPieceColumns; column += sm90::kPanelColumns) {
        sm90::store_box(out.map, {piece.column + column, piece.row},
                        tile.elements + (column * kPieceRows));
      }
      sm90::wait_for_bulk_reads();
    }
    outbox.pipe.release(turn);

    if (leads && piece.ends_tile && piece.band < out.signals.bands) {
      sm90::wait_for_bulk_writes();
      count_towards_band(out.signals, piece.band,
                         order.tickets_in(piece.band) * kGemmClusterBlocks * kComputingGroups);
    }
    __syncwarp();
  }
}

}  // namespace tilewave::gemm_kernel
