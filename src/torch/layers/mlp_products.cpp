// They are operators, so that the FLOP meter and the profiler see them.
#include "layers/mlp_products.h"

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "gemm/gemm_launch.h"
#include "gemm/matrices.h"
#include "tilewave/mlp.h"

namespace tilewave::binding {
namespace {

using GateHalf = std::optional<std::int64_t>;
using ThreeTensors = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// A smaller result leaves too many SMs without a wide tile.
constexpr std::int64_t kFewestRows = 512, kFewestElements = std::int64_t{1} << 22;

at::Tensor new_rows(const at::Tensor& left, std::int64_t columns, at::ScalarType dtype) {
  return empty_unfilled({left.size(0), columns}, {columns, 1}, left.options().dtype(dtype));
}

MatrixView optional_matrix(const at::Tensor& tensor) {
  return tensor.defined() ? matrix_of(tensor) : MatrixView{};
}

GateAndUp matrices_of(const Tensors& pair) {
  return {matrix_of(pair[0]), optional_matrix(pair[1])};
}

template <typename CoreCall>
void run(const CoreCall& call, const at::Tensor& left) {
  Launch launch("mlp", left);
  call_core([&] { gemm(call, launch.workspace(workspace_bytes(call)), launch.stream()); });
}

ThreeTensors product_kernel(const at::Tensor& x, const at::Tensor& gate, const OptionalTensor& up,
                            const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                            GateHalf gate_half, std::int64_t kind) {
  const ActivationForm form{gate_half, static_cast<Activation>(kind)};
  const at::Tensor none;
  const auto result = [&](std::int64_t columns) { return new_rows(x, columns, x.scalar_type()); };
  const Tensors inner = {result(gate.size(1)), up ? result(gate.size(1)) : none};
  const Tensors weights = form.gate_and_up({gate, up.value_or(none)});
  const Tensors biases = form.gate_and_up({gate_bias.value_or(none), up_bias.value_or(none)});
  const auto elements = [](const at::Tensor& bias) {
    return bias.defined() ? bias.const_data_ptr() : nullptr;
  };
  const at::Tensor hidden = result(weights[0].size(1));
  run(ActivatedProduct{.x = matrix_of(x),
                       .weights = matrices_of(weights),
                       .biases = {elements(biases[0]), elements(biases[1])},
                       .activation = form.kind,
                       .inner = matrices_of(form.gate_and_up(inner)),
                       .hidden = matrix_of(hidden)},
      x);
  return {inner[0], inner[1], hidden};
}

ThreeTensors gradient_kernel(const at::Tensor& grad, const at::Tensor& weight,
                             const at::Tensor& gate, const OptionalTensor& up, GateHalf gate_half,
                             std::int64_t kind, bool wants_hidden) {
  const ActivationForm form{gate_half, static_cast<Activation>(kind)};
  const auto result = [&](bool is_wanted, std::int64_t columns) {
    return is_wanted ? new_rows(grad, columns, grad.scalar_type()) : at::Tensor();
  };
  const Tensors grads = {result(true, gate.size(1)), result(up.has_value(), gate.size(1))};
  const at::Tensor hidden = result(wants_hidden, weight.size(1));
  run(ActivatedGradient{.grad = matrix_of(grad),
                        .weight = matrix_of(weight),
                        .activation = form.kind,
                        .inner = matrices_of(form.gate_and_up({gate, up.value_or(at::Tensor())})),
                        .grad_inner = matrices_of(form.gate_and_up(grads)),
                        .hidden = optional_matrix(hidden)},
      grad);
  return {grads[0], grads[1], hidden};
}

at::Tensor sum_kernel(const at::Tensor& a, const at::Tensor& b, const at::Tensor& c,
                      const at::Tensor& d, at::ScalarType dtype) {
  at::Tensor out = new_rows(a, b.size(1), dtype);
  run(SumOfProducts{{matrix_of(a), matrix_of(c)}, {matrix_of(b), matrix_of(d)}, matrix_of(out)}, a);
  return out;
}

bool has_aligned_rows(const at::Tensor& matrix) {
  return !matrix.defined() ||
         (matrix.stride(1) == 1 && matrix.size(1) % 8 == 0 && is_addressable(matrix_of(matrix)));
}

// Whether the kernel takes left @ right, and gains by it. It is slower than cuBLAS on rows that are
// not aligned to 128 bytes. A dispatch mode would not know these operators.
bool suits(const at::Tensor& left, const at::Tensor& right) {
  return has_layer_kernels(left) && !c10::impl::dispatch_mode_enabled() &&
         left.size(0) >= kFewestRows && left.size(0) * right.size(1) >= kFewestElements &&
         right.size(0) % 64 == 0 && right.size(1) % 64 == 0 && !why_gemm_refuses(left) &&
         has_aligned_rows(left) && is_addressable(matrix_of(right));
}

InnerAndHidden unpacked(const ThreeTensors& results) {
  return {{std::get<0>(results), std::get<1>(results)}, std::get<2>(results)};
}

}  // namespace

std::optional<InnerAndHidden> activated_product(const at::Tensor& rows, const Tensors& weights,
                                                const Tensors& biases,
                                                const ActivationForm& activation) {
  static const auto op = find_op<product_kernel>("tilewave::_activated_gemm");
  const auto is_aligned = [](const at::Tensor& bias) {
    return !bias.defined() || reinterpret_cast<std::uintptr_t>(bias.const_data_ptr()) % 16 == 0;
  };
  if (!suits(rows, weights[0]) || (weights[1].defined() && !suits(rows, weights[1])) ||
      !std::ranges::all_of(biases, is_aligned)) {
    return std::nullopt;
  }
  return unpacked(op.call(rows, weights[0], if_defined(weights[1]), if_defined(biases[0]),
                          if_defined(biases[1]), activation.gate_half,
                          static_cast<std::int64_t>(activation.kind)));
}

std::optional<InnerAndHidden> activated_gradient(const at::Tensor& grad, const at::Tensor& weight,
                                                 const Tensors& inner,
                                                 const ActivationForm& activation,
                                                 bool wants_hidden) {
  static const auto op = find_op<gradient_kernel>("tilewave::_activated_gemm_backward");
  if (!suits(grad, weight) || !std::ranges::all_of(inner, has_aligned_rows)) return std::nullopt;
  return unpacked(op.call(grad, weight, inner[0], if_defined(inner[1]), activation.gate_half,
                          static_cast<std::int64_t>(activation.kind), wants_hidden));
}

OptionalTensor sum_of_products(const Tensors& left, const Tensors& right, at::ScalarType dtype) {
  static const auto op = find_op<sum_kernel>("tilewave::_sum_of_gemms");
  for (const int term : {0, 1}) {
    if (!suits(left[term], right[term]) || !has_aligned_rows(right[term])) return std::nullopt;
  }
  return op.call(left[0], right[0], left[1], right[1], dtype);
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_activated_gemm(Tensor x, Tensor gate, Tensor? up, Tensor? gate_bias, Tensor? up_bias, "
      "int? gate_half, int kind) -> (Tensor, Tensor, Tensor)");
  library.def(
      "_activated_gemm_backward(Tensor grad, Tensor weight, Tensor gate, Tensor? up, "
      "int? gate_half, int kind, bool wants_hidden) -> (Tensor, Tensor, Tensor)");
  library.def("_sum_of_gemms(Tensor a, Tensor b, Tensor c, Tensor d, ScalarType dtype) -> Tensor");
  library.impl("_activated_gemm", c10::DispatchKey::CUDA, TORCH_FN(product_kernel));
  library.impl("_activated_gemm_backward", c10::DispatchKey::CUDA, TORCH_FN(gradient_kernel));
  library.impl("_sum_of_gemms", c10::DispatchKey::CUDA, TORCH_FN(sum_kernel));
}

}  // namespace tilewave::binding
