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
  int panels;
  int matrix;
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

// As Product::out. A stack must be addressable, and have 16-bit elements.
struct Output {
  sm90::MatrixMap map;  // If `has_map`.
  void* data;
  std::int64_t row_stride;
  int rows;
  int columns;
  bool has_map;
  bool is_float;
  bool adds;

  static Output of(const Operand& out, bool adds = false) {
    const MatrixView& view = out.first;
    const bool is_float = view.dtype == DType::kFloat32;
    const bool has_map = !is_float && has_addressable_rows(view);
    return {.map = has_map ? out.map(kConsumerRows) : sm90::MatrixMap{},
            .data = view.data,
            .row_stride = view.row_stride,
            .rows = static_cast<int>(view.rows),
            .columns = static_cast<int>(view.columns),
            .has_map = has_map,
            .is_float = is_float,
            .adds = adds};
  }

  // Float32 would need four turns of the buffer, so each warp of the consumer stores its own rows,
  // from `first_row` on.
  template <int kColumns>
  __device__ __forceinline__ void store_floats(const sm90::Accumulator<kColumns>& tile,
                                               int first_row, int first_column) const {
    const int lane = sm90::lane_index(), left = first_column + sm90::fragment_column(lane, 0);
    const auto each_pair = [&](auto put) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int row = first_row + sm90::fragment_row(lane, half);
        const int count = row < rows ? columns - left : 0;
        float* const target = sm90::opaque(static_cast<float*>(data) + (row * row_stride) + left);
#pragma unroll
        for (int i = 2 * half; i < tile.kSize; i += 4) {
          const int column = sm90::fragment_column(0, i);
          put(column < count, target + column, tile[i], tile[i + 1]);
        }
      }
    };
    if (adds) {
      each_pair([](auto... arguments) { sm90::atomic_add_if(arguments...); });
    } else {
      each_pair([](auto... arguments) { sm90::store_if(arguments...); });
    }
  }

  // A whole warp calls this. Once all its lanes have returned, the buffer is free.
  template <class T>
  __device__ __forceinline__ void store(const Subtile& subtile,
                                        const SubtileBuffer<T>& buffer) const {
    if (!has_map) {
      store_by_elements(subtile, buffer);
    } else if (subtile.rows < kConsumerRows && subtile.row + subtile.rows < rows) {
      store_by_lanes(subtile, buffer);
    } else if (sm90::lane_index() == 0 && subtile.rows > 0) {
#pragma unroll 1
      for (int column = 0; column < subtile.panels * kPanelColumns; column += kPanelColumns) {
        const sm90::Corner corner{subtile.column + column, subtile.row, subtile.matrix};
        const T* const panel = buffer.elements + (column * kConsumerRows);
        adds ? sm90::add_box(map, corner, panel) : sm90::store_box(map, corner, panel);
      }
      sm90::wait_for_bulk_reads();
    }
  }

 private:
  __device__ __forceinline__ std::uint16_t* at(const Subtile& subtile, int row, int column) const {
    return static_cast<std::uint16_t*>(data) + ((subtile.row + row) * row_stride) + subtile.column +
           column;
  }

  __device__ __forceinline__ int columns_of(const Subtile& subtile) const {
    return smaller(columns - subtile.column, subtile.panels * kPanelColumns);
  }

  // For rows that may start anywhere.
  template <class T>
  __device__ __forceinline__ void store_by_elements(const Subtile& subtile,
                                                    const SubtileBuffer<T>& buffer) const {
    constexpr int kRowsAtOnce = 4, kPerLane = kSubtileColumns / 32;
    const int lane = sm90::lane_index(), count = columns_of(subtile) - lane;
    const int height = smaller(subtile.rows, kConsumerRows);
    const auto* elements = reinterpret_cast<const std::uint16_t*>(buffer.elements);
    std::uint16_t* target = at(subtile, 0, lane);
#pragma unroll 1
    for (int first = 0; first < height; first += kRowsAtOnce) {
      std::uint16_t values[kRowsAtOnce][kPerLane];
#pragma unroll
      for (int i = 0; i < kRowsAtOnce * kPerLane; ++i) {
        const int row = first + (i / kPerLane), column = lane + (32 * (i % kPerLane));
        values[i / kPerLane][i % kPerLane] =
            elements[sm90::tile_offset_bytes(kConsumerRows, row, column) / 2];
      }
#pragma unroll
      for (int row = 0; row < kRowsAtOnce; ++row, target += row_stride) {
#pragma unroll
        for (int i = 0; i < kPerLane; ++i) {
          if (first + row < height && 32 * i < count) target[32 * i] = values[row][i];
        }
      }
    }
  }

  // For a run that ends inside the matrix, where TMA would not clip the subtile.
  template <class T>
  __device__ __forceinline__ void store_by_lanes(const Subtile& subtile,
                                                 const SubtileBuffer<T>& buffer) const {
    constexpr int kLanesPerRow = kSubtileColumns / 8;
    const int column = sm90::lane_index() % kLanesPerRow * 8;
    if (column >= columns_of(subtile)) return;
    const auto* bytes = reinterpret_cast<const char*>(buffer.elements);
#pragma unroll 1
    for (int row = sm90::lane_index() / kLanesPerRow; row < subtile.rows;
         row += 32 / kLanesPerRow) {
      *reinterpret_cast<uint4*>(at(subtile, row, column)) = *reinterpret_cast<const uint4*>(
          bytes + sm90::tile_offset_bytes(kConsumerRows, row, column));
    }
  }
};

}  // namespace tilewave::gemm_kernel
