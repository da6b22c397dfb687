#include "mlp/plan.h"

#include <cstdint>
#include <span>

#include "gemm/arguments.h"
#include "gemm/plan.h"
#include "runtime/current_device.h"
#include "runtime/dtype.h"
#include "runtime/require.h"

namespace tilewave {
namespace {

void check_by_rows(const char* name, const MatrixView& view) {
  require(has_addressable_rows(view), "gemm: ", name, " has strides ", view.row_stride, " and ",
          view.column_stride, " at address ", view.data,
          ", but must be stored by rows that are aligned to 16 bytes");
}

// For a product with an activation, which reads or writes `out` in chunks of 16 bytes.
void check_activated(const char* out_name, const Product& product, Activation activation) {
  require(activation <= Activation::kGeluSigmoid, "gemm: there is no activation ",
          static_cast<int>(activation));
  check_gemm(product, {});
  check_by_rows("a", product.a);
  check_by_rows(out_name, product.out);
  require(product.out.rows == 1 || product.out.row_stride < (1 << 30), "gemm: ", out_name,
          " has a stride of ", product.out.row_stride, ", but it must be under 2^30");
  require(product.out.dtype == product.a.dtype && product.out.columns % 8 == 0, "gemm: ", out_name,
          " is ", dtype_name(product.out.dtype), " with ", product.out.columns,
          " columns, but must have the dtype of a, and a multiple of 8");
}

void check_is_with_up(const char* name, const MatrixView& view, bool has_up) {
  require((view.data != nullptr) == has_up, "gemm: ", name,
          " must be given if, and only if, there is an up projection");
}

// As for one product of these sizes.
Tiling tiling_of(std::int64_t m, std::int64_t n, std::int64_t k, std::span<const int> widths,
                 bool has_workspace) {
  const Product sizes{.a = {.rows = m, .columns = k}, .b = {.rows = k, .columns = n}, .out = {}};
  return choose_tiling(sizes, {}, gemm_clusters(bind_current_device(), /*free_sms=*/0),
                       has_workspace, widths);
}

}  // namespace

Tiling checked_tiling(const ActivatedProduct& call, bool has_workspace) {
  const auto& [x, weights, biases, activation, inner, hidden] = call;
  const bool has_up = weights.up.data != nullptr;
  check_activated("inner.gate", {x, weights.gate, inner.gate, biases[0]}, activation);
  check_activated("hidden", {x, weights.gate, hidden}, activation);
  check_is_with_up("inner.up", inner.up, has_up);
  require(has_up || biases[1] == nullptr, "gemm: there is a bias for up, but no weight");
  if (has_up) {
    check_activated("inner.up", {x, weights.up, inner.up, biases[1]}, activation);
    require(weights.up.columns == weights.gate.columns &&
                is_stored_by_rows(weights.up) == is_stored_by_rows(weights.gate),
            "gemm: the weights of gate and up must have the same sizes, and both be stored by "
            "rows or both by columns");
  }
  return tiling_of(x.rows, (has_up ? 2 : 1) * hidden.columns, x.columns, kWideTiles, has_workspace);
}

Tiling checked_tiling(const ActivatedGradient& call, bool has_workspace) {
  const auto check = [&](const char* name, const MatrixView& view) {
    check_activated(name, {call.grad, call.weight, view}, call.activation);
  };
  const bool has_up = call.inner.up.data != nullptr;
  check("inner.gate", call.inner.gate);
  check("grad_inner.gate", call.grad_inner.gate);
  check_is_with_up("grad_inner.up", call.grad_inner.up, has_up);
  if (has_up) {
    check("inner.up", call.inner.up);
    check("grad_inner.up", call.grad_inner.up);
  }
  if (call.hidden.data != nullptr) check("hidden", call.hidden);
  return tiling_of(call.grad.rows, call.weight.columns, call.grad.columns, kWideTiles,
                   has_workspace);
}

Tiling checked_tiling(const SumOfProducts& call, bool has_workspace) {
  require(call.a[0].dtype == call.a[1].dtype, "gemm: the terms are ", dtype_name(call.a[0].dtype),
          " and ", dtype_name(call.a[1].dtype), ", but must have one dtype");
  std::int64_t steps = 0;
  for (const int term : {0, 1}) {
    check_gemm({call.a[term], call.b[term], call.out}, {});
    check_by_rows("a", call.a[term]);
    check_by_rows("b", call.b[term]);
    steps += ceil_div(call.a[term].columns, kStepTerms);
  }
  return tiling_of(call.out.rows, call.out.columns, steps * kStepTerms, kTileWidths, has_workspace);
}

std::size_t workspace_bytes(const ActivatedProduct& call) {
  return workspace_bytes(checked_tiling(call, /*has_workspace=*/true));
}

std::size_t workspace_bytes(const ActivatedGradient& call) {
  return workspace_bytes(checked_tiling(call, /*has_workspace=*/true));
}

std::size_t workspace_bytes(const SumOfProducts& call) {
  return workspace_bytes(checked_tiling(call, /*has_workspace=*/true));
}

}  // namespace tilewave
