// The way of a subtile from a consumer's registers to global memory.
//
// The consumer writes it to a buffer in shared memory, and goes on. The consumer's store warp takes
// it from there, and is the only one that waits for global memory.
#pragma once

#include <cstdint>

#include "gemm/config.cuh"
#include "sm90/atomics.cuh"

namespace tilewave::gemm_kernel {

inline constexpr int kSubtilePanels = 2;
inline constexpr int kSubtileColumns = kSubtilePanels * kPanelColumns;

template <class T>
using SubtileBuffer = sm90::SharedTile<T, kConsumerRows, kSubtileColumns>;

// Where the subtile in a buffer goes.
struct Subtile {
  int row;
  int column;
  int rows;  // Those that are left of the tile from `row` on: may be 0 or less.
  int band;  // kNoTile ends the store warp's work.
  bool ends_tile;
};

// The barriers that hand one buffer from a consumer to its store warp and back.
struct BufferPipe {
  sm90::Pipe<1> pipe;
  Subtile subtile;

  __device__ __forceinline__ void init() { pipe.init(sm90::kWarpgroupThreads / 32, 1); }

  // Each warp of the consumer calls this, and `write` fills in the warp's rows.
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

// A matrix of 16-bit elements, stored by rows.
struct Output {
  CUtensorMap map;
  std::uint16_t* data;
  std::int64_t row_stride;
  int rows;
  int columns;

  static Output of(const MatrixView& view) {
    return {map_of(view, kConsumerRows), static_cast<std::uint16_t*>(view.data), view.row_stride,
            static_cast<int>(view.rows), static_cast<int>(view.columns)};
  }

  // A whole warp calls this. Once all its lanes have returned, the buffer is free.
  template <class T>
  __device__ __forceinline__ void store(const Subtile& subtile,
                                        const SubtileBuffer<T>& buffer) const {
    if (subtile.rows < kConsumerRows && subtile.row + subtile.rows < rows) {
      store_by_lanes(subtile, buffer);
    } else if (sm90::lane_index() == 0 && subtile.rows > 0) {
#pragma unroll
      for (int column = 0; column < kSubtileColumns; column += kPanelColumns) {
        sm90::store_box(map, {subtile.column + column, subtile.row},
                        buffer.elements + (column * kConsumerRows));
      }
      sm90::wait_for_bulk_reads();
    }
  }

  // For a run that ends inside the matrix, where TMA would not clip the subtile.
  template <class T>
  __device__ __forceinline__ void store_by_lanes(const Subtile& subtile,
                                                 const SubtileBuffer<T>& buffer) const {
    constexpr int kLanesPerRow = kSubtileColumns / 8;
    const int column = sm90::lane_index() % kLanesPerRow * 8;
    if (subtile.column + column >= columns) return;
    const auto* bytes = reinterpret_cast<const char*>(buffer.elements);
#pragma unroll 1
    for (int row = sm90::lane_index() / kLanesPerRow; row < subtile.rows;
         row += 32 / kLanesPerRow) {
      *reinterpret_cast<uint4*>(data + ((subtile.row + row) * row_stride) + subtile.column +
                                column) =
          *reinterpret_cast<const uint4*>(bytes +
                                          sm90::tile_offset_bytes(kConsumerRows, row, column));
    }
  }
};

}  // namespace tilewave::gemm_kernel
