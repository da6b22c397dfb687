// The float32 sums of dQ, dK or dV [batch, heads, rows, head_dim], to which several items add.
//
// They are kept in the order of wgmma's registers, so that every access is coalesced and needs no
// shuffle: 16x16 squares, across and then down, each as two float4 for each of 32 lanes. A strip is
// one row of squares. Rows are the padded ones of plan/packing.h.
#pragma once

#include <cstdint>

#include "attention/plan/packing.h"
#include "sm90/atomics.cuh"
#include "sm90/global_memory.cuh"
#include "tilewave/tensor.h"

namespace tilewave::attention {

struct Sums {
  float4* data;
  int heads;
  int squares_down;
  int squares_across;

  static constexpr int kSquareSize = 64;
  static constexpr int kNoRow = 0x7FFF'FFF0;  // Past the end of any sums.
  static constexpr int kNoStrip = -1;

  static Sums of(const TensorView& gradient, float4* memory, int segments) {
    return {.data = memory,
            .heads = static_cast<int>(gradient.sizes[1]),
            .squares_down = padded_length(static_cast<int>(gradient.sizes[2]), segments) / 16,
            .squares_across = static_cast<int>(ceil_div(gradient.sizes[3], 16))};
  }

  // kNoStrip past the end.
  __device__ __forceinline__ int strip(sm90::TileOrigin origin) const {
    const int down = origin.row / 16;
    return down < squares_down ? (((origin.batch * heads) + origin.head) * squares_down) + down
                               : kNoStrip;
  }

  // How many squares there are from this one to the end of its strip; 0 or less past the end.
  __device__ __forceinline__ int squares_from(int strip, int column) const {
    return strip != kNoStrip ? squares_across - (column / 16) : 0;
  }

  __device__ __forceinline__ float4* square(int strip, int column) const {
    return data + ((static_cast<std::int64_t>(strip) * squares_across + column / 16) * kSquareSize);
  }

  // For slow paths: one entry of the strip that starts at `origin`.
  __device__ __forceinline__ float& element(sm90::TileOrigin origin, int row, int column) const {
    const int lane = (row % 8 * 4) + (column % 8 / 2);
    float4* four = square(strip(origin), column) + (column % 16 / 8 * 32) + lane;
    return reinterpret_cast<float*>(four)[(row / 8 * 2) + (column % 2)];
  }

  // A warp adds its 16 rows, but for the squares that lie past an end.
  template <int kColumns>
  __device__ __forceinline__ void add(sm90::TileOrigin origin, int first_column,
                                      const sm90::Accumulator<kColumns>& rows) const {
    const int squares = squares_from(strip(origin), first_column);
    float4* sums = sm90::opaque(square(strip(origin), first_column) + sm90::lane_index());
    const auto add_squares = [&](int count) {
#pragma unroll
      for (int i = 0; i < rows.kSize; i += 4) {
        if (i / 8 >= count) break;
        sm90::atomic_add(sums + (8 * i), {rows[i], rows[i + 1], rows[i + 2], rows[i + 3]});
      }
    };
    // The usual case takes one branch, rather than one for each square.
    squares >= kColumns / 16 ? add_squares(kColumns / 16) : add_squares(squares);
  }

  // 64 columns of a strip, on their way through shared memory.
  using Staged = float4[4 * kSquareSize];

  static __device__ __forceinline__ void stage(const sm90::Accumulator<64>& rows, Staged& staged) {
#pragma unroll
    for (int i = 0; i < rows.kSize; i += 4) {
      staged[(8 * i) + sm90::lane_index()] = {rows[i], rows[i + 1], rows[i + 2], rows[i + 3]};
    }
  }

  static __device__ __forceinline__ void add_staged_to(sm90::Accumulator<64>& rows,
                                                       const Staged& staged) {
#pragma unroll
    for (int i = 0; i < rows.kSize; i += 4) {
      const float4 four = staged[(8 * i) + sm90::lane_index()];
      rows[i] += four.x;
      rows[i + 1] += four.y;
      rows[i + 2] += four.z;
      rows[i + 3] += four.w;
    }
  }

  // A converged warp has TMA add consecutive strips to the sums, and returns once it has read them.
  __device__ __forceinline__ void send(int first_strip, int strips, int first_column,
                                       const Staged* staged, bool replaces) const {
    const int size = staged_size(first_column);
    if (sm90::elect_one()) {
#pragma unroll 1
      for (int i = 0; i < (size > 0 ? strips : 0); ++i) {
        float4* sums = square(first_strip + i, first_column);
        replaces ? sm90::bulk_store(sums, staged[i], size) : sm90::bulk_add(sums, staged[i], size);
      }
      sm90::wait_for_bulk_reads();
    }
    __syncwarp();
  }

  // The other way round. It counts as one arrival on `filled` once they are there.
  __device__ __forceinline__ void fetch(int first_strip, int strips, int first_column,
                                        Staged* staged, sm90::Barrier& filled) const {
    const int size = staged_size(first_column);
    if (sm90::elect_one()) {
      filled.arrive_expecting(strips * size * sizeof(float4));
#pragma unroll 1
      for (int i = 0; i < (size > 0 ? strips : 0); ++i) {
        sm90::bulk_load(staged[i], square(first_strip + i, first_column), size, filled);
      }
    }
    __syncwarp();
  }

  // Drops fetched sums from L2, which then need not write them back. That works on whole lines.
  __device__ __forceinline__ void discard(int first_strip, int strips, int first_column) const {
    constexpr int kLine = 128 / sizeof(float4);
    const int own = kLine * sm90::lane_index();
    if (reinterpret_cast<std::uintptr_t>(data) % 128 == 0 && own < staged_size(first_column)) {
#pragma unroll 1
      for (int i = 0; i < strips; ++i)
        sm90::discard_line(square(first_strip + i, first_column) + own);
    }
    __syncwarp();
  }

  // How much of a Staged lies inside the sums.
  __device__ __forceinline__ int staged_size(int first_column) const {
    return smaller(larger(squares_across - (first_column / 16), 0), 4) * kSquareSize;
  }

  template <int kColumns>
  __device__ __forceinline__ sm90::Accumulator<kColumns> read(sm90::TileOrigin origin,
                                                              int first_column) const {
    const float4* sums = square(strip(origin), first_column) + sm90::lane_index();
    const int squares = squares_from(strip(origin), first_column);
    sm90::Accumulator<kColumns> rows;
#pragma unroll
    for (int i = 0; i < rows.kSize; i += 4) {
      const float4 four = i / 8 < squares ? __ldcg(sums + (8 * i)) : float4{};
      rows[i] = four.x;
      rows[i + 1] = four.y;
      rows[i + 2] = four.z;
      rows[i + 3] = four.w;
    }
    return rows;
  }
};

}  // namespace tilewave::attention
