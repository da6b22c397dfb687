#include "gemm/matrices.h"

#include <ATen/ops/zeros.h>

#include "common/stats.h"
#include "common/views.h"

namespace tilewave::binding {
namespace {

// `matrix`, then zeros up to these sizes, in rows that are aligned.
at::Tensor copy_by_rows(const at::Tensor& matrix, std::int64_t rows, std::int64_t columns) {
  copies_made.add();
  const at::Tensor copy = at::zeros({rows, padded_dim(columns)}, matrix.options());
  copy.narrow(0, 0, matrix.size(0)).narrow(1, 0, matrix.size(1)).copy_(matrix);
  return copy.narrow(1, 0, columns);
}

// A copy keeps the orientation, since a transposing one is several times slower.
at::Tensor with_sizes(const at::Tensor& matrix, std::int64_t rows, std::int64_t columns) {
  if (matrix.size(0) == rows && matrix.size(1) == columns && is_addressable(matrix_of(matrix))) {
    return matrix;
  }
  return matrix.stride(0) == 1 ? copy_by_rows(matrix.t(), columns, rows).t()
                               : copy_by_rows(matrix, rows, columns);
}

at::Tensor left_operand(const at::Tensor& a, LeftLayout layout) {
  if (layout == LeftLayout::kAny) return with_sizes(a, a.size(0), a.size(1));
  const std::int64_t k = layout == LeftLayout::kDense ? padded_dim(a.size(1)) : a.size(1);
  const bool fits = a.stride(1) == 1 && a.stride(0) != 1 && is_addressable(matrix_of(a)) &&
                    (layout == LeftLayout::kByRows || (a.is_contiguous() && a.size(1) == k));
  return fits ? a : copy_by_rows(a, a.size(0), k);
}

}  // namespace

MatrixView matrix_of(const at::Tensor& tensor) {
  // The core writes only to a result, for which the caller has called mutable_data_ptr() if it is
  // not new.
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .dtype = core_dtype(tensor).value_or(DType::kBool),
          .rows = tensor.size(0),
          .columns = tensor.size(1),
          .row_stride = tensor.stride(0),
          .column_stride = tensor.stride(1)};
}

Factors::Factors(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
                 LeftLayout layout, std::int64_t n)
    : a_(left_operand(a, layout)), b_(with_sizes(b, k(), n)) {
  if (!bias) return;
  bias_ = bias->unsqueeze(0);
  if (bias->size(0) != n + (n % 2) || bias->stride(0) != 1 || !is_addressable(matrix_of(bias_))) {
    bias_ = copy_by_rows(bias_, 1, n);
  }
}

Product Factors::into(const at::Tensor& out) const {
  return {matrix_of(a_), matrix_of(b_), matrix_of(out),
          bias_.defined() ? bias_.const_data_ptr() : nullptr};
}

at::Tensor unpadded(const at::Tensor& matrix, std::int64_t columns) {
  if (matrix.size(1) == columns) return matrix;
  copies_made.add();
  return matrix.narrow(1, 0, columns).clone(at::MemoryFormat::Contiguous);
}

}  // namespace tilewave::binding
