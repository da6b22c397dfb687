// The description from which TMA loads tiles of a strided view.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "tilewave/tensor.h"

namespace tilewave::sm90 {

struct TensorMap {
  CUtensorMap map;
  // TMA does not promise that a stride of 0 works. A broadcast dimension is therefore given a size
  // of 1, and its coordinate is multiplied by 0 instead of 1.
  int batch_step;
  int head_step;
};

// For an addressable, non-empty view [batch, heads, rows, columns], loaded in panels of `tile_rows`
// rows. What lies past the view's end reads as 0. The thread must have a CUDA context.
TensorMap make_tensor_map(const TensorView& view, int tile_rows);

// The same for a matrix of contiguous lines, which is moved in panels of `box_lines` lines.
CUtensorMap make_matrix_map(void* data, std::int64_t lines, std::int64_t length,
                            std::int64_t line_stride, int box_lines);

}  // namespace tilewave::sm90
