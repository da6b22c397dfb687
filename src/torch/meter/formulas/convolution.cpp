#include <c10/util/accumulate.h>

#include <array>
#include <cstdint>

#include "meter/formulas/formulas.h"

namespace tilewave::binding::meter {
namespace {

// Every weight is used once at each position, which takes care of groups.
Entry convolutions(const Arguments& arguments, Flops positions, int count) {
  const at::Tensor input = arguments.tensor("input");
  const Flops per_position = Flops{1} * input.size(0) * arguments.tensor("weight").numel();
  return {.key = key_of(input, at::Float32Op::CONV),
          .work = multiply_adds(input, per_position * positions * count)};
}

Flops positions_in(const at::Tensor& image) {
  TORCH_CHECK(image.dim() >= 2);
  return c10::multiply_integers(image.sizes().slice(2));
}

Entry convolution(const Arguments& arguments) {
  const at::Tensor input = arguments.tensor("input");
  if (arguments.flag("transposed")) return convolutions(arguments, positions_in(input), 1);

  const at::Tensor weight = arguments.tensor("weight");
  const c10::DimVector stride = arguments.integers("stride");
  const c10::DimVector padding = arguments.integers("padding");
  const c10::DimVector dilation = arguments.integers("dilation");
  c10::SmallVector<ConvolutionAxis, 3> axes;
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) {
    // One value stands for every axis.
    const auto along = [&](c10::IntArrayRef all) { return all.at(all.size() == 1 ? 0 : dim - 2); };
    axes.push_back({.input = input.size(dim),
                    .kernel = weight.size(dim),
                    .stride = along(stride),
                    .padding = along(padding),
                    .dilation = along(dilation)});
  }
  return convolutions(arguments, output_positions({axes.data(), axes.size()}), 1);
}

Entry convolution_gradients(const Arguments& arguments) {
  const at::Tensor image = arguments.tensor(arguments.flag("transposed") ? "input" : "grad_output");
  const int gradients =
      (arguments.flag("output_mask", 0) ? 1 : 0) + (arguments.flag("output_mask", 1) ? 1 : 0);
  return convolutions(arguments, positions_in(image), gradients);
}

constexpr auto kConvolutionFormulas = std::to_array<NamedFormula>({
    {"aten::convolution", convolution},
    {"aten::_convolution", convolution},
    {"aten::convolution_backward", convolution_gradients},
});

}  // namespace

std::span<const NamedFormula> convolution_formulas() { return kConvolutionFormulas; }

}  // namespace tilewave::binding::meter
