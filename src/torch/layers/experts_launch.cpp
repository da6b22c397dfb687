#include "layers/experts_launch.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/strides.h>

#include "gemm/matrices.h"
#include "layers/layer_op.h"

namespace tilewave::binding {
namespace {

// Deterministic mode would fill at::empty(), the rows that no expert has too.
at::Tensor unfilled(c10::IntArrayRef sizes, const at::TensorOptions& options) {
  return empty_unfilled(sizes, c10::contiguous_strides(sizes), options);
}

// Calls `call(routing, stream)` of the core.
template <typename CoreCall>
void run(const RoutedRows& routed, const CoreCall& call) {
  Launch launch("experts", routed.tables);
  call_core([&] {
    Routing routing{routed.tokens, routed.top_k, routed.experts};
    // Only route() writes them, when they are new.
    routing.tables = const_cast<std::int32_t*>(
        launch.array<std::int32_t>("tables", routed.tables, {routing_words(routing)}));
    call(routing, launch.stream());
  });
}

ExpertMatrices matrices_of(const at::Tensor& stack) {
  const std::int64_t stride = stack.size(0) > 1 ? stack.stride(0) : stack.numel();
  return {matrix_of(stack.select(0, 0)), stride};
}

at::Tensor product_by_rows(const at::Tensor& rows, const at::Tensor& weights,
                           const OptionalTensor& bias, const at::Tensor& tables,
                           std::int64_t tokens, std::int64_t top_k, std::int64_t experts) {
  at::Tensor out = unfilled({rows.size(0), weights.size(2)}, rows.options());
  run({tables, tokens, top_k, experts}, [&](const Routing& routing, cudaStream_t stream) {
    grouped_gemm(matrix_of(rows), matrices_of(weights), bias ? bias->const_data_ptr() : nullptr,
                 matrix_of(out), routing, stream);
  });
  return out;
}

at::Tensor product_over_rows(const at::Tensor& left, const at::Tensor& right,
                             const at::Tensor& tables, std::int64_t tokens, std::int64_t top_k,
                             std::int64_t experts) {
  at::Tensor out = unfilled({experts, left.size(1), right.size(1)}, left.options());
  run({tables, tokens, top_k, experts}, [&](const Routing& routing, cudaStream_t stream) {
    grouped_gemm_over_rows(matrix_of(left), matrix_of(right), matrices_of(out), routing, stream);
  });
  return out;
}

}  // namespace

RoutedRows RoutedRows::of(const at::Tensor& choices, std::int64_t experts) {
  RoutedRows routed{{}, choices.size(0), choices.size(1), experts};
  call_core([&] {
    routed.tables = unfilled({routing_words({routed.tokens, routed.top_k, experts})},
                             choices.options().dtype(at::kInt));
  });
  const at::Tensor dense = choices.contiguous();
  run(routed, [&](const Routing& routing, cudaStream_t stream) {
    route(dense.const_data_ptr<std::int64_t>(), routing, stream);
  });
  return routed;
}

at::Tensor RoutedRows::gather(const at::Tensor& of_tokens) const {
  at::Tensor rows =
      unfilled({routed_rows({tokens, top_k, experts}), of_tokens.size(1)}, of_tokens.options());
  const at::Tensor source = is_addressable(matrix_of(of_tokens)) && of_tokens.is_contiguous()
                                ? of_tokens
                                : of_tokens.clone(at::MemoryFormat::Contiguous);
  run(*this, [&](const Routing& routing, cudaStream_t stream) {
    gather_rows(matrix_of(source), matrix_of(rows), routing, stream);
  });
  return rows;
}

at::Tensor RoutedRows::sum(const at::Tensor& rows) const {
  at::Tensor sums = unfilled({tokens, rows.size(1)}, rows.options());
  run(*this, [&](const Routing& routing, cudaStream_t stream) {
    sum_rows(matrix_of(rows), matrix_of(sums), routing, stream);
  });
  return sums;
}

at::Tensor RoutedRows::product(const at::Tensor& rows, const at::Tensor& weights,
                               const at::Tensor& bias) const {
  static const auto op = find_op<product_by_rows>("tilewave::_grouped_gemm");
  return op.call(rows, weights, if_defined(bias), tables, tokens, top_k, experts);
}

at::Tensor RoutedRows::weight_gradient(const at::Tensor& rows, const at::Tensor& grad,
                                       const at::Tensor& weights) const {
  static const auto op = find_op<product_over_rows>("tilewave::_grouped_gemm_over_rows");
  return weights.stride(2) == 1 ? op.call(rows, grad, tables, tokens, top_k, experts)
                                : op.call(grad, rows, tables, tokens, top_k, experts).mT();
}

at::Tensor RoutedRows::bias_gradient(const at::Tensor& grad) const {
  const at::Tensor ones = at::ones({grad.size(0), 8}, grad.options());
  return product_over_rows(ones, grad, tables, tokens, top_k, experts).select(1, 0);
}

at::Tensor RoutedRows::gate(const at::Tensor& gate_up, const at::Tensor& weights,
                            const ExpertGate& form) const {
  at::Tensor hidden = unfilled({gate_up.size(0), gate_up.size(1) / 2}, gate_up.options());
  const at::Tensor dense = weights.contiguous();
  run(*this, [&](const Routing& routing, cudaStream_t stream) {
    gate_forward({matrix_of(gate_up), dense.const_data_ptr<float>(), matrix_of(hidden)}, form,
                 routing, stream);
  });
  return hidden;
}

RoutedRows::GateGradients RoutedRows::gate_gradients(const at::Tensor& gate_up,
                                                     const at::Tensor& weights,
                                                     const ExpertGate& form,
                                                     const at::Tensor& hidden) const {
  const at::Tensor dense = weights.contiguous();
  GateGradients grads{unfilled(gate_up.sizes(), gate_up.options()), at::zeros_like(dense)};
  run(*this, [&](const Routing& routing, cudaStream_t stream) {
    gate_backward({matrix_of(gate_up), dense.const_data_ptr<float>(), matrix_of(hidden)},
                  matrix_of(grads.gate_up), grads.weights.mutable_data_ptr<float>(), form, routing,
                  stream);
  });
  return grads;
}

TORCH_LIBRARY_FRAGMENT(tilewave, library) {
  library.def(
      "_grouped_gemm(Tensor rows, Tensor weights, Tensor? bias, Tensor tables, int tokens, "
      "int top_k, int experts) -> Tensor");
  library.impl("_grouped_gemm", c10::DispatchKey::CUDA, TORCH_FN(product_by_rows));
  library.def(
      "_grouped_gemm_over_rows(Tensor left, Tensor right, Tensor tables, int tokens, int top_k, "
      "int experts) -> Tensor");
  library.impl("_grouped_gemm_over_rows", c10::DispatchKey::CUDA, TORCH_FN(product_over_rows));
}

}  // namespace tilewave::binding
