// The work of an operator, from its arguments. A formula runs before the operator has checked them,
// and may throw.
#pragma once

#include <ATen/Context.h>

#include <span>
#include <string_view>

#include "common/boxed_arguments.h"
#include "meter/entry.h"

namespace tilewave::binding::meter {

using Formula = Entry (*)(const Arguments&);

// It holds for every overload of the operator, in place too.
struct NamedFormula {
  std::string_view op;
  Formula formula;
};

std::span<const NamedFormula> product_formulas();
std::span<const NamedFormula> convolution_formulas();
std::span<const NamedFormula> recurrent_formulas();
std::span<const NamedFormula> attention_formulas();

// For the operators of FlashAttention's packages, whose namespaces differ from build to build.
Formula flash_package_formula(std::string_view op);

// A product in which each element of `left` meets so many columns of the other operand.
Entry product(const at::Tensor& left, Flops columns);
Entry product(const at::Tensor& left, const at::Tensor& right);

// Null if there is none.
Formula find_formula(std::string_view op);

// The device and dtype of `operand`. The dtype is "tf32" where PyTorch lets `kind` round to it.
Key key_of(const at::Tensor& operand, at::Float32Op kind);

// The work of so many multiply-adds on elements like `operand`'s. A complex one is four real ones.
Work multiply_adds(const at::Tensor& operand, Flops count);

}  // namespace tilewave::binding::meter
