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

// The same for a view whose rows may be packed sequences. Each load then names a row, and all from
// there on read as 0. The map has 2^30 rows, and two more dimensions that move their end there: one
// steps forward by a row, and the other steps back, by wrapping around the 64-bit addresses.
struct RaggedMap : TensorMap {
  static constexpr int kRows = 1 << 30;
  static constexpr std::int64_t kWrapBytes = std::int64_t{1} << 35;  // Over any row's stride.

  int is_packed;  // 1 or 0.
};

// A packed view has a batch of 1.
RaggedMap make_ragged_map(const TensorView& view, int tile_rows, bool is_packed);

// The same for a stack of matrices, [1, matrices, lines, length], which is moved in panels of
// `box_lines` lines. A map of one matrix gives it for every index.
struct MatrixMap {
  CUtensorMap map;
  int matrix_step;  // As in TensorMap.
};

MatrixMap make_matrix_map(const TensorView& view, int box_lines);

}  // namespace tilewave::sm90
