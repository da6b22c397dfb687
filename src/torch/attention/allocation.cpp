#include "attention/allocation.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/strides.h>

#include <array>
#include <cstddef>
#include <utility>

#include "common/stats.h"
#include "override/torch_cuda.h"

namespace tilewave::binding {

at::Tensor empty_in_order_of(const at::Tensor& like, const c10::SymInt& columns) {
  TORCH_CHECK_VALUE(like.dim() == 4, "attention: a tensor has shape ", like.sym_sizes(),
                    ", but must be [batch, heads, length, head_dim]");
  const std::array sizes{like.sym_size(0), like.sym_size(1), like.sym_size(2), columns};
  const c10::SymIntArrayRef strides = like.sym_strides();

  // In a dense tensor, a dimension of size 1 has the same stride as the next one out.
  const auto is_inside = [&](std::size_t a, std::size_t b) {
    if (strides[a] == 0 || strides[b] == 0) return false;
    return strides[a] < strides[b] || (sizes[a] == 1 && sizes[b] != 1 && strides[a] == strides[b]);
  };
  std::array<std::size_t, 3> outermost_first{0, 1, 2};
  for (const auto& [outer, inner] : {std::pair{0, 1}, std::pair{0, 2}, std::pair{1, 2}}) {
    if (is_inside(outermost_first[outer], outermost_first[inner])) {
      std::swap(outermost_first[outer], outermost_first[inner]);
    }
  }

  std::array<c10::SymInt, 4> dense{1, 1, 1, 1};
  std::size_t inside = 3;
  for (int place = 2; place >= 0; --place) {
    const std::size_t dim = outermost_first[place];
    dense[dim] = dense[inside] * sizes[inside];
    inside = dim;
  }
  if (is_traced(like) || !like.is_cuda()) {
    return at::empty_strided_symint(sizes, dense, like.options());
  }
  return empty_unfilled(C10_AS_INTARRAYREF_SLOW(sizes), C10_AS_INTARRAYREF_SLOW(dense),
                        like.options());
}

at::Tensor empty_lse(const at::Tensor& q) {
  const at::TensorOptions options = q.options().dtype(at::kFloat);
  if (is_traced(q) || !q.is_cuda()) return at::empty_symint(q.sym_sizes().slice(0, 3), options);
  const c10::IntArrayRef sizes = q.sizes().slice(0, 3);
  return empty_unfilled(sizes, c10::contiguous_strides(sizes), options);
}

at::Tensor empty_state(const Call& call) {
  const at::Tensor& q = call.q;
  const bool has_parts = has_lse_parts(call);
  if (!has_parts && call.dropout_p == 0) return {};
  c10::SymInt words = dropout_words(call);
  if (has_parts) words += q.sym_size(0) * q.sym_size(1) * q.sym_size(2);
  const at::TensorOptions options = q.options().dtype(at::kLong);
  if (is_traced(q) || !q.is_cuda()) return at::empty_symint({words}, options);
  return empty_unfilled({words.expect_int()}, {1}, options);
}

bool is_usable(const TensorView& view) {
  return view.sizes[3] == padded_dim(view.sizes[3]) && is_addressable(view);
}

at::Tensor usable_copy(const at::Tensor& tensor) {
  copies_made.add();
  const std::int64_t dim = tensor.size(3);
  const at::Tensor source = unexpanded(tensor, /*dims=*/2);
  const at::Tensor copy = empty_in_order_of(source, padded_dim(dim));
  copy.slice(3, 0, dim).copy_(source);
  copy.slice(3, dim).zero_();
  return copy.expand({tensor.size(0), tensor.size(1), -1, -1});
}

Inputs empty_gradients(const Call& call, bool mask_needs_grad) {
  const auto dense = [](const at::Tensor& like) {
    return like.defined() ? at::empty_symint(like.sym_sizes(), like.options()) : like;
  };
  return {empty_in_order_of(call.q), empty_in_order_of(call.k), empty_in_order_of(call.v),
          mask_needs_grad ? dense(call.mask) : at::Tensor(), dense(call.sinks)};
}

Inputs with_placeholders(Inputs grads) {
  for (at::Tensor* optional : {&grads.mask, &grads.sinks}) {
    if (!optional->defined()) *optional = at::empty({0}, grads.q.options());
  }
  return grads;
}

}  // namespace tilewave::binding
