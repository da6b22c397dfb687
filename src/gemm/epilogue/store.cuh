// The way of results from a warpgroup's registers to global memory, and the signal behind them.
//
// A consumer puts 64 x 128 subtiles in its buffer and goes on. A warp of its own stores
// them, and is the only one that waits for global memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/atomic>

#include "gemm/scheduler/tile_order.h"
#include "sm90/atomics.cuh"
#include "sm90/boxes.cuh"
#include "sm90/tiles.cuh"

namespace tilewave::gemm_kernel {

inline constexpr int kConsumers = 2;
inline constexpr int kSubtileRows = kGemmTileRows / kConsumers;
inline constexpr int kSubtilePanels = 2;
inline constexpr int kSubtileColumns = kSubtilePanels * sm90::kPanelColumns;

struct Output {
  CUtensorMap map;
  std::uint16_t* data;
  std::int64_t row_stride;
  int rows;
  int columns;
  BandSignals signals;
  unsigned delay_ns;
};

struct Subtile {
  int row;
  int column;
  int rows;  // May be 0 or less.
  int band;  // Negative after the last subtile.
  bool ends_tile;
};

template <class T>
using SubtileBuffer = sm90::SharedTile<T, kSubtileRows, kSubtileColumns>;

struct BufferPipe {
  sm90::Pipe<1> pipe;
  Subtile subtile;

  __device__ __forceinline__ void init() { pipe.init(sm90::kWarpgroupThreads / 32, 1); }

  // Each warp of the group calls this, and `write` fills in the warp's rows.
  template <class Write>
  __device__ __forceinline__ void put(sm90::Stage<1>& phase, const Subtile& next, Write write) {
    sm90::Barrier& filled = pipe.claim(phase);
    write();
    if (threadIdx.x % sm90::kWarpgroupThreads == 0) subtile = next;
    sm90::publish_shared_writes();
    filled.arrive_as_warp();
    phase.advance();
  }
};

// For a subtile that ends inside the matrix, where TMA would not clip it.
template <class T>
__device__ __forceinline__ void store_by_lanes(const Output& out, const Subtile& subtile,
                                               const SubtileBuffer<T>& tile) {
  constexpr int kLanesPerRow = kSubtileColumns / 8;
  const int column = sm90::lane_index() % kLanesPerRow * 8;
  if (subtile.column + column >= out.columns) return;
  const auto* bytes = reinterpret_cast<const char*>(tile.elements);
#pragma unroll 1
  for (int row = sm90::lane_index() / kLanesPerRow; row < subtile.rows; row += 32 / kLanesPerRow) {
    *reinterpret_cast<uint4*>(out.data + ((subtile.row + row) * out.row_stride) + subtile.column +
                              column) =
        *reinterpret_cast<const uint4*>(bytes + sm90::tile_offset_bytes(kSubtileRows, row, column));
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
__device__ __forceinline__ void store_subtiles(const Output& out, const TileOrder& order,
                                               BufferPipe& buffer_pipe,
                                               const SubtileBuffer<T>& tile) {
  const bool leads = sm90::lane_index() == 0;
  for (sm90::Stage<1> phase;; phase.advance()) {
    buffer_pipe.pipe.wait(phase);
    const Subtile subtile = buffer_pipe.subtile;
    if (subtile.band < 0) return;

    if (out.delay_ns > 0) __nanosleep(out.delay_ns);
    if (subtile.rows < kSubtileRows && subtile.row + subtile.rows < out.rows) {
      store_by_lanes(out, subtile, tile);
    } else if (leads && subtile.rows > 0) {
#pragma unroll
      for (int column = 0; column < kSubtileColumns; column += sm90::kPanelColumns) {
        sm90::store_box(out.map, {subtile.column + column, subtile.row},
                        tile.elements + (column * kSubtileRows));
      }
      sm90::wait_for_bulk_reads();
    }
    buffer_pipe.pipe.release(phase);

    if (leads && subtile.ends_tile && subtile.band < out.signals.bands) {
      sm90::wait_for_bulk_writes();
      count_towards_band(out.signals, subtile.band,
                         order.tickets_in(subtile.band) * kGemmClusterBlocks * kConsumers);
    }
    __syncwarp();
  }
}

}  // namespace tilewave::gemm_kernel
