#include "common/copies.h"

#include <cstdint>

#include "attention/allocation.h"
#include "common/stats.h"
#include "common/views.h"

namespace tilewave::binding {

bool is_usable(const TensorView& view) {
  return view.sizes[3] == padded_dim(view.sizes[3]) && is_addressable(view);
}

at::Tensor usable_copy(const at::Tensor& tensor) {
  count_copy();
  const std::int64_t dim = tensor.size(3);
  const at::Tensor source = unexpanded(tensor, /*dims=*/2);
  const at::Tensor copy = empty_in_order_of(source, padded_dim(dim));
  copy.slice(3, 0, dim).copy_(source);
  copy.slice(3, dim).zero_();
  return copy.expand({tensor.size(0), tensor.size(1), -1, -1});
}

}  // namespace tilewave::binding
