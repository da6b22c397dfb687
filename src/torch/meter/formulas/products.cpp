// Products of matrices and vectors.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "meter/formulas/formulas.h"

namespace tilewave::binding::meter {
namespace {

const at::Tensor& operand(const Arguments& arguments, std::size_t index) {
  return arguments.values().at(index).toTensor();
}

// With or without a batch. The operands follow one another, from position `kLeft`.
template <std::size_t kLeft>
Entry matrix_product(const Arguments& arguments) {
  return product(operand(arguments, kLeft), operand(arguments, kLeft + 1));
}

template <std::size_t kLeft>
Entry vector_product(const Arguments& arguments) {
  return product(operand(arguments, kLeft), 1);
}

Entry linear_product(const Arguments& arguments) {
  return product(operand(arguments, 0), operand(arguments, 1).size(0));
}

// x @ gate, and x @ up if there is one.
Entry gate_and_up_products(const Arguments& arguments) {
  const Flops products = arguments.tensor("up").defined() ? 2 : 1;
  return product(operand(arguments, 0), products * operand(arguments, 1).size(1));
}

Entry sum_of_two_products(const Arguments& arguments) {
  Entry entry = matrix_product<0>(arguments);
  entry.work += matrix_product<2>(arguments).work;
  return entry;
}

Entry outer_product(const Arguments& arguments) {
  return product(operand(arguments, 1), operand(arguments, 2).numel());
}

// The weight is packed in a backend's own way, but its scales have one entry for each column.
template <std::size_t kScales, std::int64_t kColumnDim>
Entry packed_product(const Arguments& arguments) {
  return product(operand(arguments, 0), operand(arguments, kScales).size(kColumnDim));
}

// `offs` holds the end of each group along one dimension. What lies past the last is not computed.
Entry grouped_product(const Arguments& arguments) {
  const at::Tensor& left = operand(arguments, 0);
  const at::Tensor& right = operand(arguments, 1);
  const at::Tensor ends = arguments.tensor("offs");
  if (left.dim() == 3 && right.dim() == 3) return product(left, right.size(-1));

  Entry entry = product(left, right.size(-1));
  std::int64_t split = left.size(right.dim() == 3 ? 0 : 1);
  if (left.dim() == 3) {  // A column meets one of the left matrices, not all.
    split = right.size(-1);
    entry.work = Work::dense(entry.work.executed / std::max<std::int64_t>(left.size(0), 1));
  }
  if (split == 0) return entry;
  const Flops per_index = entry.work.executed / split;
  entry.dependence = dependence_on({ends}, [=](const Integers& values) {
    const std::int64_t end = values[0].empty() ? 0 : values[0].back();
    return Work::dense(per_index * std::clamp<std::int64_t>(end, 0, split));
  });
  return entry;
}

// The experts' products, whose tables start with the number of each one's rows, without padding.
Entry routed_product(const Arguments& arguments) {
  const at::Tensor& left = operand(arguments, 0);
  const Flops per_row = multiply_adds(left, left.size(1) * operand(arguments, 1).size(-1)).executed;
  const auto size = [&](const char* name) { return arguments.integer(name).value_or(0); };
  return {
      .key = key_of(left, at::Float32Op::MATMUL),
      .work = Work::dense(per_row * size("tokens") * size("top_k")),
      .dependence = dependence_on(
          {arguments.tensor("tables").narrow(0, 0, size("experts"))}, [=](const Integers& counts) {
            return Work::dense(per_row * std::reduce(counts[0].begin(), counts[0].end()));
          })};
}

constexpr auto kProductFormulas = std::to_array<NamedFormula>({
    {"aten::mm", matrix_product<0>},
    {"aten::bmm", matrix_product<0>},
    {"aten::_int_mm", matrix_product<0>},
    {"aten::_scaled_mm", matrix_product<0>},
    {"aten::_scaled_mm_v2", matrix_product<0>},
    {"aten::addmm", matrix_product<1>},
    {"aten::_addmm_activation", matrix_product<1>},
    {"aten::addbmm", matrix_product<1>},
    {"aten::baddbmm", matrix_product<1>},
    {"aten::dot", vector_product<0>},
    {"aten::vdot", vector_product<0>},
    {"aten::mv", vector_product<0>},
    {"aten::addmv", vector_product<1>},
    {"aten::addr", outer_product},
    {"aten::_weight_int4pack_mm", packed_product<3, 1>},
    {"aten::_weight_int4pack_mm_for_cpu", packed_product<3, 1>},
    {"aten::_weight_int8pack_mm", packed_product<2, 0>},
    {"aten::_grouped_mm", grouped_product},
    {"aten::_scaled_grouped_mm", grouped_product},
    {"aten::_scaled_grouped_mm_v2", grouped_product},
    {"tilewave::gemm", matrix_product<0>},
    {"tilewave::_activated_gemm", gate_and_up_products},
    {"tilewave::_activated_gemm_backward", matrix_product<0>},
    {"tilewave::_sum_of_gemms", sum_of_two_products},
    {"tilewave::_add_gemm", matrix_product<1>},
    {"tilewave::_banded_gemm", matrix_product<0>},
    {"tilewave::_grouped_gemm", routed_product},
    {"tilewave::_grouped_gemm_over_rows", routed_product},
    {"tilewave::_head", linear_product},
});

}  // namespace

Entry product(const at::Tensor& left, Flops columns) {
  const int per_element = left.scalar_type() == at::kFloat4_e2m1fn_x2 ? 2 : 1;
  return {.key = key_of(left, at::Float32Op::MATMUL),
          .work = multiply_adds(left, columns * left.numel() * per_element)};
}

Entry product(const at::Tensor& left, const at::Tensor& right) {
  Entry entry = product(left, right.size(-1));
  entry.right = right;
  return entry;
}

std::span<const NamedFormula> product_formulas() { return kProductFormulas; }

}  // namespace tilewave::binding::meter
