// From torch's matrices to ones that the product's kernel can take.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "tilewave/gemm.h"

namespace tilewave::binding {

// For a 2-D tensor of float16 or bfloat16.
MatrixView matrix_of(const at::Tensor& tensor);

// What a call needs of its left operand.
enum class LeftLayout : std::uint8_t { kAny, kByRows, kDense };

// The operands of a valid product with k and n from 1. One that the kernel cannot take is copied
// and counted, with zeros added up to `n` columns, and for kDense, until k is a multiple of 8.
class Factors {
 public:
  Factors(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& bias,
          LeftLayout layout, std::int64_t n);

  std::int64_t k() const { return a_.size(1); }
  std::int64_t n() const { return b_.size(1); }
  Product into(const at::Tensor& out) const;

 private:
  at::Tensor a_;
  at::Tensor b_;
  at::Tensor bias_;
};

// The first columns of a result, dense.
at::Tensor unpadded(const at::Tensor& matrix, std::int64_t columns);

}  // namespace tilewave::binding
