// Where rows lie in memory, and how the threads of a kernel share them.
//
// A chunk is the adjacent elements that a thread moves in one access. The threads that share a row
// are its lanes. A tile is as much of a row as its lanes hold in registers at once.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>

#include "runtime/addresses.h"
#include "runtime/dtype.h"
#include "runtime/integers.h"
#include "tilewave/tensor.h"

namespace tilewave::layers {

inline constexpr int kWarpSize = 32;
inline constexpr int kBlockThreads = 256;
inline constexpr int kChunkBytes = 16;

// One row of a view. Its `data` is null if the view is absent.
struct Row {
  char* data = nullptr;
  DType dtype = DType::kFloat32;
};

inline Row only_row(const TensorView& view) { return {static_cast<char*>(view.data), view.dtype}; }

struct RowIndex {
  unsigned outer, middle, inner;
};

// A view as kernels take it.
struct Rows {
  Row first;
  std::int64_t stride_bytes[3] = {};

  TILEWAVE_HOST_DEVICE explicit operator bool() const { return first.data != nullptr; }

  TILEWAVE_HOST_DEVICE Row operator[](RowIndex index) const {
    return {first.data + index.outer * stride_bytes[0] + index.middle * stride_bytes[1] +
                index.inner * stride_bytes[2],
            first.dtype};
  }
};

// `view`, with its first three dimensions in the given order. One of size 1 broadcasts.
inline Rows rows_of(const TensorView& view, const std::array<int, 3>& order = {0, 1, 2}) {
  Rows rows{.first = only_row(view)};
  if (!rows) return rows;
  for (int dim = 0; dim < 3; ++dim) {
    if (view.sizes[order[dim]] == 1) continue;
    rows.stride_bytes[dim] = view.strides[order[dim]] * element_bytes(view.dtype);
  }
  return rows;
}

// Numbers the rows of views of equal sizes, in the order in which the first view's lie in memory.
class RowOrder {
 public:
  RowOrder(const TensorView& view, std::initializer_list<TensorView> others)
      : width(static_cast<int>(view.sizes[3])) {
    const auto step = [&](int dim) {
      return view.sizes[dim] == 1 ? INT64_MAX : std::abs(view.strides[dim]);
    };
    std::sort(dims_.begin(), dims_.end(), [&](int a, int b) { return step(a) > step(b); });
    middle_ = static_cast<unsigned>(view.sizes[dims_[1]]);
    inner_ = static_cast<unsigned>(view.sizes[dims_[2]]);
    count = static_cast<unsigned>(view.sizes[dims_[0]]) * middle_ * inner_;
    const auto has_one_stride = [&](const TensorView& each) {
      const Rows rows = of(each);
      const std::int64_t inner = rows.stride_bytes[2];
      return (middle_ == 1 || rows.stride_bytes[1] == inner * inner_) &&
             (count == middle_ * inner_ || rows.stride_bytes[0] == inner * inner_ * middle_);
    };
    if (has_one_stride(view) && std::ranges::all_of(others, has_one_stride)) inner_ = count;
  }

  Rows of(const TensorView& view) const { return rows_of(view, dims_); }

  TILEWAVE_HOST_DEVICE RowIndex operator[](unsigned row) const {
    if (inner_ == count) return {.outer = 0, .middle = 0, .inner = row};  // Spares two divisions.
    const unsigned rest = row / inner_;
    return {.outer = rest / middle_, .middle = rest % middle_, .inner = row % inner_};
  }

  unsigned count;
  int width;

 private:
  std::array<int, 3> dims_ = {0, 1, 2};
  unsigned middle_, inner_;
};

// Whether all rows of the views that are present divide into aligned chunks of `count` elements.
inline bool has_whole_chunks(int count, std::initializer_list<TensorView> views) {
  return std::ranges::all_of(views, [count](const TensorView& view) {
    if (view.data == nullptr) return true;
    const int bytes = std::min(kChunkBytes, count * element_bytes(view.dtype));
    const Rows rows = rows_of(view);
    return view.sizes[3] % count == 0 && is_aligned(view.data, bytes) &&
           std::ranges::all_of(rows.stride_bytes, [&](auto stride) { return stride % bytes == 0; });
  });
}

// A block is `lanes` x `rows_per_block` threads, and a grid has `tiles` blocks along y.
struct Tiling {
  int lanes;  // A power of two within a warp, or else whole warps.
  int rows_per_block;
  int tiles;
};

// For rows of `width` elements, of which a lane holds `per_lane`.
constexpr Tiling tiling_of(int width, int per_lane, int max_lanes) {
  const int tiles = ceil_div(width, per_lane * max_lanes);
  const int needed = ceil_div(width, per_lane * tiles);
  const int lanes = needed <= kWarpSize ? static_cast<int>(std::bit_ceil<unsigned>(needed))
                                        : ceil_div(needed, kWarpSize) * kWarpSize;
  return {.lanes = lanes, .rows_per_block = larger(1, kBlockThreads / lanes), .tiles = tiles};
}

// A row that starts anywhere: `head` single elements, `chunks` aligned chunks, and a tail.
struct RowSplit {
  int head, chunks, tail_begin, singles;

  // The column of one of the `singles`: those of the head, then those of the tail.
  TILEWAVE_HOST_DEVICE constexpr int single(int index) const {
    return index < head ? index : tail_begin + index - head;
  }
};

// Chunks have `count` elements, and the row starts `offset` elements into one. Unless the row has
// no chunks, the head and the tail each have at least `margin` elements, a multiple of `count`.
TILEWAVE_HOST_DEVICE constexpr RowSplit split_row(int width, int count, int offset, int margin) {
  const int head = smaller(width, (count - offset) % count + margin);
  const int chunks = larger(0, width - head - margin) / count;
  return {.head = head,
          .chunks = chunks,
          .tail_begin = head + chunks * count,
          .singles = width - chunks * count};
}

}  // namespace tilewave::layers
