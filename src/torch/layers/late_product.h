// A node whose forward pass only saves, and whose last product follows it. A checkpoint's
// recomputation stops at the last tensor that is saved, and so leaves out a block's last product as
// it does in PyTorch.
#pragma once

#include <ATen/ops/_unsafe_view.h>

#include <cstdint>
#include <vector>

#include "layers/products.h"

namespace tilewave::binding {

// What such a node returns. It is never read, so it borrows the storage of another tensor.
inline at::Tensor stand_in(at::IntArrayRef sizes, const at::Tensor& lender) {
  at::Tensor result = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(lender.storage()),
                                                               lender.key_set(), lender.dtype());
  result.unsafeGetTensorImpl()->set_sizes_and_strides(sizes,
                                                      std::vector<std::int64_t>(sizes.size()));
  return result;
}

// The matrix that `multiply()` gives takes the place of the stand-in `result` in the graph.
template <typename Multiply>
at::Tensor late_product(const at::Tensor& result, const Multiply& multiply) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor product = multiply();
  at::Tensor out = at::_unsafe_view(product, result.sizes());
  // A selective checkpoint keeps the product, and must notice a change in place.
  torch::autograd::impl::set_version_counter(out, torch::autograd::impl::version_counter(product));
  if (result.requires_grad()) {
    torch::autograd::impl::set_gradient_edge(out, torch::autograd::impl::gradient_edge(result));
  }
  return out;
}

}  // namespace tilewave::binding
