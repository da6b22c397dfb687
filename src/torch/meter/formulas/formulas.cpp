#include "meter/formulas/formulas.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <string>

namespace tilewave::binding::meter {
namespace {

std::string_view name_of(at::ScalarType dtype) {
  constexpr auto kTypes = static_cast<std::size_t>(at::ScalarType::Undefined);
  static const auto& names = *new auto([] {
    std::array<std::string, kTypes> all;
    for (std::size_t index = 0; index < kTypes; ++index) {
      const auto type = static_cast<at::ScalarType>(index);
      all[index] = at::isQIntType(type) ? "quantized" : c10::getDtypeNames(type).first;
    }
    return all;
  }());
  return names.at(static_cast<std::size_t>(dtype));
}

}  // namespace

Formula find_formula(std::string_view op) {
  if (op.ends_with('_')) op.remove_suffix(1);
  for (const auto family :
       {product_formulas(), convolution_formulas(), recurrent_formulas(), attention_formulas()}) {
    const auto found = std::ranges::find(family, op, &NamedFormula::op);
    if (found != family.end()) return found->formula;
  }
  return flash_package_formula(op);
}

Key key_of(const at::Tensor& operand, at::Float32Op kind) {
  const bool is_tf32 = operand.is_cuda() && operand.scalar_type() == at::kFloat &&
                       at::globalContext().float32Precision(at::Float32Backend::CUDA, kind) ==
                           at::Float32Precision::TF32;
  return {.op = {},
          .dtype = is_tf32 ? "tf32" : name_of(operand.scalar_type()),
          .device = operand.device()};
}

Work multiply_adds(const at::Tensor& operand, Flops count) {
  return Work::dense(count * (operand.is_complex() ? 8 : 2));
}

}  // namespace tilewave::binding::meter
