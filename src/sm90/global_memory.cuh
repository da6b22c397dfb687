// Moves of tiles from and to global memory.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "sm90/pipe.cuh"
#include "sm90/tensor_map.h"
#include "sm90/tiles.cuh"

namespace tilewave::sm90 {

// A tile's first row in a view [batch, heads, rows, columns].
struct TileOrigin {
  int batch;
  int head;
  int row;
};

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}
__device__ __forceinline__ void prefetch(const TensorMap& source) { prefetch(source.map); }

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The 128 aligned bytes may hold anything afterwards.
__device__ __forceinline__ void discard_line(void* address) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
}

// A ragged map, with the row at which a packed sequence ends.
struct RowsBefore {
  const RaggedMap& source;
  int end;
};

// Either kind of source, from one column on. What lies past its last column reads as 0.
template <class Source>
struct ColumnsFrom {
  const Source& source;
  int first;
};

// `corner` is that of the tile's first panel.
template <class T, int kRows, int kColumns, int kRank>
__device__ __forceinline__ void load_panels(SharedTile<T, kRows, kColumns>& tile,
                                            const CUtensorMap& map, std::int32_t (&corner)[kRank],
                                            Barrier& filled) {
  filled.arrive_expecting(sizeof(tile));
  const int first_column = corner[0];
#pragma unroll
  for (int column = 0; column < kColumns; column += kPanelColumns) {
    corner[0] = first_column + column;
    cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global,
                                    tile.elements + (column * kRows), &map, corner, &filled.state);
  }
}

// One thread starts a TMA load. It counts as one arrival on `filled` once the tile is there.
template <class Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const TensorMap& source, TileOrigin origin,
                                          Barrier& filled, int first_column = 0) {
  std::int32_t corner[] = {first_column, origin.row, origin.head * source.head_step,
                           origin.batch * source.batch_step};
  load_panels(tile, source.map, corner, filled);
}
template <class Tile>
__device__ __forceinline__ void load_tile(Tile& tile, RowsBefore rows, TileOrigin origin,
                                          Barrier& filled, int first_column = 0) {
  const RaggedMap& source = rows.source;
  const int forward = source.is_packed * rows.end;
  const int back = source.is_packed * RaggedMap::kRows;
  std::int32_t corner[] = {first_column, origin.row + back - forward,
                           origin.head * source.head_step,
                           (origin.batch * source.batch_step) + forward, back};
  load_panels(tile, source.map, corner, filled);
}

template <class Tile, class Source>
__device__ __forceinline__ void load_tile(Tile& tile, ColumnsFrom<Source> columns,
                                          TileOrigin origin, Barrier& filled) {
  load_tile(tile, columns.source, origin, filled, columns.first);
}

// A converged warp has TMA bring a tile into L2.
template <int kColumns>
__device__ __forceinline__ void prefetch_tile(const TensorMap& source, TileOrigin origin) {
  if (elect_one()) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&source.map),
          "r"(column), "r"(origin.row), "r"(origin.head * source.head_step),
          "r"(origin.batch * source.batch_step)
          : "memory");
    }
  }
  __syncwarp();
}

// A converged warp waits for a ring's next stage, and starts its load. One lane first calls
// `describe(index)`, and the stage's consumers see what that writes.
template <class Tile, int kStages, class Source, class Describe>
__device__ __forceinline__ void load_next(Tile (&ring)[kStages], Pipe<kStages>& pipe,
                                          Stage<kStages>& stage, const Source& source,
                                          TileOrigin origin, Describe describe) {
  Barrier& filled = pipe.claim(stage);
  if (elect_one()) {
    describe(stage.index);
    load_tile(ring[stage.index], source, origin, filled);
  }
  __syncwarp();
  stage.advance();
}
template <class Tile, int kStages, class Source>
__device__ __forceinline__ void load_next(Tile (&ring)[kStages], Pipe<kStages>& pipe,
                                          Stage<kStages>& stage, const Source& source,
                                          TileOrigin origin) {
  load_next(ring, pipe, stage, source, origin, [](int /*index*/) {});
}

// A store under a predicate. If some lanes branch around a store instead, ptxas takes the enclosing
// loop to be divergent, and moves its wgmma descriptors out of the uniform registers.
__device__ __forceinline__ void store_if(bool wanted, void* target, uint4 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(target), "r"(value.x), "r"(value.y),
                 "r"(value.z), "r"(value.w)
               : "memory");
}
__device__ __forceinline__ void store_if(bool wanted, float* target, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(target), "f"(value)
               : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, float* target, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }"
               :
               : "r"(static_cast<int>(wanted)), "l"(target), "f"(first), "f"(second)
               : "memory");
}

// The same for data that is not read again soon, and should be the first to leave L2.
__device__ __forceinline__ void stream_out_if(bool wanted, void* target, uint4 value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.b32 [%1], {%2, %3, %4, %5}; }"
      :
      : "r"(static_cast<int>(wanted)), "l"(target), "r"(value.x), "r"(value.y), "r"(value.z),
        "r"(value.w)
      : "memory");
}

// Starts one thread's copy to shared memory.
__device__ __forceinline__ void start_copy_if(bool wanted, uint4* target, const void* source) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16; }"
      :
      : "r"(static_cast<int>(wanted)), "r"(shared_address(target)), "l"(source)
      : "memory");
}

// Makes one group of the copies that this thread has started since the last.
__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" : : : "memory");
}

// Until all but the newest `kLeft` of this thread's groups have arrived.
template <int kLeft>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kLeft) : "memory");
}

// Gives 0 if the load is not wanted.
__device__ __forceinline__ float load_if(bool wanted, const float* source) {
  float value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.cg.f32 %0, [%2]; }"
               : "+f"(value)
               : "r"(static_cast<int>(wanted)), "l"(source));
  return value;
}

// Hides how a pointer was computed, so that constant offsets from it stay immediate operands.
template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Four lanes each hold a quarter of four 16-byte pieces. Returns piece `lane % 4` whole.
__device__ __forceinline__ uint4 gather_piece(uint4 quarters) {
  const auto trade = [](std::uint32_t& first, std::uint32_t& second, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
    first = upper ? received : first;
    second = upper ? second : received;
  };
  trade(quarters.x, quarters.y, 1);
  trade(quarters.z, quarters.w, 1);
  trade(quarters.x, quarters.z, 2);
  trade(quarters.y, quarters.w, 2);
  return quarters;
}

// Where a thread's upper and lower row go, and how many of their columns: 0 for no row at all.
template <class T>
struct RowTargets {
  T* starts[2];
  int columns[2];
};

// A warp stores its 16 rows, 16 bytes to a lane. Going straight from registers takes no shared
// memory and no barrier, so loads for the next item are never held up.
template <class T, int kColumns>
__device__ __forceinline__ void store_rows(const RowTargets<T>& targets,
                                           const PackedTile<T, kColumns>& rows) {
  const int lane = lane_index();
  const std::uint32_t* pairs = rows.pairs;
  if constexpr (kColumns == 16) {
    const bool lower = lane % 2 != 0;
    const int column = lane % 4 / 2 * 8;
    store_if(column < (lower ? targets.columns[1] : targets.columns[0]),
             (lower ? targets.starts[1] : targets.starts[0]) + column,
             gather_piece({pairs[0], pairs[1], pairs[2], pairs[3]}));
  } else {
    static_assert(kColumns % 32 == 0);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      T* first = opaque(targets.starts[half] + (lane % 4 * 8));
      const int columns = targets.columns[half] - (lane % 4 * 8);
#pragma unroll
      for (int r = half; r < rows.kSize; r += 8) {
        const uint4 piece = gather_piece({pairs[r], pairs[r + 2], pairs[r + 4], pairs[r + 6]});
        store_if(r / 8 * 32 < columns, first + (r / 8 * 32), piece);
      }
    }
  }
}

template <int kColumns>
__device__ __forceinline__ void store_rows(const RowTargets<float>& targets,
                                           const Accumulator<kColumns>& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own_column = fragment_column(lane_index(), 0);
    float* first = opaque(targets.starts[half] + own_column);
#pragma unroll
    for (int i = 2 * half; i < rows.kSize; i += 4) {
      const int column = fragment_column(0, i);
      store_if(column < targets.columns[half] - own_column, first + column, rows[i], rows[i + 1]);
    }
  }
}

}  // namespace tilewave::sm90
