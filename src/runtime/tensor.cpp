#include "tilewave/tensor.h"

#include <cstdint>

#include "runtime/addresses.h"
#include "runtime/dtype.h"

namespace tilewave {

bool is_addressable(const TensorView& view) {
  // The rules of a TMA tensor map, in elements.
  const std::int64_t stride_multiple = 16 / element_bytes(view.dtype);
  const std::int64_t stride_limit = (std::int64_t{1} << 40) / element_bytes(view.dtype);

  if (is_empty(view)) return true;
  if (!is_aligned(view.data, 16)) return false;
  if (view.sizes[3] > 1 && view.strides[3] != 1) return false;
  if (view.sizes[2] > 1 && view.strides[2] == 0) return false;
  for (int dim = 0; dim < 3; ++dim) {
    const std::int64_t stride = view.sizes[dim] > 1 ? view.strides[dim] : 0;
    if (stride < 0 || stride >= stride_limit || stride % stride_multiple != 0) return false;
  }
  return true;
}

}  // namespace tilewave
