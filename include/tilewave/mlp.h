// An MLP's products on Hopper, with the work between them done in their epilogues.
//
// The MLP is hidden = f(gate) * up, or f(gate), where `gate` and `up` are products of its input,
// and then a product of `hidden`. Values are rounded where separate kernels would round them.
//
// Unless noted, all of a call's matrices are float16, or all bfloat16, and addressable: see gemm.h.
// Those with m rows are stored by rows, with a stride under 2^30, and n is a multiple of 8. No
// output overlaps another matrix.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

#include "tilewave/gemm.h"
#include "tilewave/layers.h"

namespace tilewave {

// Without an up projection, `up` has no data.
struct GateAndUp {
  MatrixView gate;
  MatrixView up;
};

// inner = x @ weights + biases, and hidden = f(inner.gate) * inner.up.
struct ActivatedProduct {
  MatrixView x;       // m x k
  GateAndUp weights;  // k x n. Both are stored by rows, or both by columns.
  // The gate's and up's, if given: n adjacent elements, aligned to 16 bytes.
  std::array<const void*, 2> biases = {};
  Activation activation = Activation::kSilu;
  GateAndUp inner;    // m x n
  MatrixView hidden;  // m x n
};

// grad @ weight is the gradient of `hidden`. It is not stored, but taken on to `inner`.
struct ActivatedGradient {
  MatrixView grad;    // m x k
  MatrixView weight;  // k x n
  Activation activation = Activation::kSilu;
  GateAndUp inner;       // m x n, as the forward pass wrote them.
  GateAndUp grad_inner;  // m x n
  MatrixView hidden;     // If it has data, it gets the forward pass's result again.
};

// out = a[0] @ b[0] + a[1] @ b[1], rounded once. All are stored by rows, and `out` may be float32.
struct SumOfProducts {
  std::array<MatrixView, 2> a;  // m x k, each with a k of its own
  std::array<MatrixView, 2> b;  // k x n
  MatrixView out;
};

// As those of gemm.h, with an optional workspace.
std::size_t workspace_bytes(const ActivatedProduct& call);
std::size_t workspace_bytes(const ActivatedGradient& call);
std::size_t workspace_bytes(const SumOfProducts& call);
void gemm(const ActivatedProduct& call, Workspace workspace, cudaStream_t stream);
void gemm(const ActivatedGradient& call, Workspace workspace, cudaStream_t stream);
void gemm(const SumOfProducts& call, Workspace workspace, cudaStream_t stream);

}  // namespace tilewave
