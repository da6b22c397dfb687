// What the kernels that give a warp to each row have in common. A lane moves 8 elements at a time.
#pragma once

#include <cstdint>

#include "experts/arguments.h"
#include "layers/chunk.cuh"
#include "runtime/current_device.h"
#include "sm90/launch.cuh"
#include "sm90/threads.cuh"

namespace tilewave::experts {

inline constexpr int kRowWarps = 4;
inline constexpr int kLaneColumns = 8;
inline constexpr int kWarpColumns = 32 * kLaneColumns;

using Floats = layers::Floats<kLaneColumns>;
template <class T>
using Chunk = layers::Chunk<T, kLaneColumns>;

// A matrix of 16-bit elements that is stored by rows.
struct Rows {
  void* data;
  std::int64_t stride;

  static Rows of(const MatrixView& view) { return {view.data, view.row_stride}; }

  template <class T>
  __device__ __forceinline__ Chunk<T>& at(int row, int column) const {
    return *reinterpret_cast<Chunk<T>*>(static_cast<T*>(data) + (row * stride) + column);
  }
};

__device__ __forceinline__ int own_row() {
  return (static_cast<int>(blockIdx.x) * kRowWarps) + sm90::warp_index();
}

template <class Params>
void launch_by_rows(void (*kernel)(Params), std::int64_t rows, const Params& params,
                    cudaStream_t stream) {
  bind_current_device();
  sm90::launch(kernel, {static_cast<int>(ceil_div(rows, kRowWarps)), 32 * kRowWarps}, stream,
               params);
}

}  // namespace tilewave::experts
