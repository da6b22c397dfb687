#include "sm90/tensor_map.h"

#include <cudaTypedefs.h>

#include <array>
#include <cstddef>

#include "runtime/driver.h"
#include "sm90/tile_layout.h"

namespace tilewave::sm90 {
namespace {

constexpr cuuint64_t kElementBytes = 2;

template <std::size_t kRank>
CUtensorMap encode(void* data, const std::array<cuuint64_t, kRank>& sizes,
                   const std::array<cuuint64_t, kRank - 1>& strides_bytes, int box_lines,
                   CUtensorMapDataType type = CU_TENSOR_MAP_DATA_TYPE_UINT16) {
  static const auto function =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const std::array<cuuint32_t, 5> box{kPanelColumns, static_cast<cuuint32_t>(box_lines), 1, 1, 1};
  const std::array<cuuint32_t, 5> element_steps{1, 1, 1, 1, 1};
  CUtensorMap map{};
  check_driver(
      function(&map, type, kRank, data, sizes.data(), strides_bytes.data(), box.data(),
               element_steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
               CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "cuTensorMapEncodeTiled");
  return map;
}

// A view's dimensions, innermost first. The stride of one that is never stepped along may be
// anything in the view, but has to be valid in the map.
template <std::size_t kRank>
struct Dimensions {
  std::array<cuuint64_t, kRank> sizes{};
  std::array<cuuint64_t, kRank - 1> strides_bytes{};

  explicit Dimensions(const TensorView& view) {
    sizes.fill(1);
    sizes[0] = view.sizes[3];
    strides_bytes.fill(view.sizes[3] * kElementBytes);
    for (int dim = 0; dim < 3; ++dim) {
      if (view.sizes[dim] == 1 || view.strides[dim] == 0) continue;
      sizes[3 - dim] = view.sizes[dim];
      strides_bytes[2 - dim] = view.strides[dim] * kElementBytes;
    }
  }

  TensorMap map(void* data, int tile_rows) const {
    return {.map = encode(data, sizes, strides_bytes, tile_rows),
            .batch_step = sizes[3] > 1 ? 1 : 0,
            .head_step = sizes[2] > 1 ? 1 : 0};
  }
};

}  // namespace

TensorMap make_tensor_map(const TensorView& view, int tile_rows) {
  return Dimensions<4>(view).map(view.data, tile_rows);
}

RaggedMap make_ragged_map(const TensorView& view, int tile_rows, bool is_packed) {
  Dimensions<5> dimensions(view);
  if (is_packed) {
    const cuuint64_t row_bytes = dimensions.strides_bytes[0];
    dimensions.sizes[1] = RaggedMap::kRows;
    dimensions.sizes[3] = dimensions.sizes[4] = RaggedMap::kRows + 1;
    dimensions.strides_bytes[2] = row_bytes;
    dimensions.strides_bytes[3] = RaggedMap::kWrapBytes - row_bytes;
  }
  return {dimensions.map(view.data, tile_rows), is_packed ? 1 : 0};
}

MatrixMap make_matrix_map(const TensorView& view, int box_lines) {
  const auto size = [&](int dim) { return static_cast<cuuint64_t>(view.sizes.at(dim)); };
  const auto stride = [&](int dim) {
    return kElementBytes * (size(dim) > 1 ? view.strides.at(dim) : ceil_div(view.sizes[3], 8) * 8);
  };
  const auto type = view.dtype == DType::kFloat16 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                                  : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  return {
      encode<3>(view.data, {size(3), size(2), size(1)}, {stride(2), stride(1)}, box_lines, type),
      size(1) > 1 ? 1 : 0};
}

}  // namespace tilewave::sm90
