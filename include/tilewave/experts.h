// A mixture of experts on Hopper: each token goes through the MLPs of a few experts.
//
// A choice is one of a token's experts. route() gives each choice a row, in the order of the
// experts, and pads each expert's rows to a multiple of 64. The other calls work on matrices of
// such rows. How many each expert has stays on the device, and no choice is dropped for lack of
// room. Rows past the last expert's are never read or written.
//
// A call enqueues its work on `stream`, on the current device, and never waits for it. Sums are in
// float32, and results are the same bit for bit on every run. The matrices of a call are all
// float16 or all bfloat16, and addressable. All but weights are stored by rows, of a multiple of 8
// elements. No two matrices of a call overlap. Errors are as in gemm.h.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <limits>

#include "tilewave/gemm.h"
#include "tilewave/layers.h"

namespace tilewave {

inline constexpr std::int64_t kMaxExperts = 4096;
inline constexpr std::int64_t kMaxChoices = std::int64_t{1} << 28;

// No size is 0.
struct Routing {
  std::int64_t tokens = 0;
  std::int64_t top_k = 0;  // Choices for each token.
  std::int64_t experts = 0;
  std::int32_t* tables = nullptr;  // routing_words() in device memory, aligned to 16 bytes.
};

// These two read only the sizes. The first is what every matrix of rows must have.
std::int64_t routed_rows(const Routing& routing);
std::int64_t routing_words(const Routing& routing);

// Fills the tables from `choices`, which is contiguous [tokens, top_k]. A choice of `experts` or
// more stands for an expert on another rank, and gets no row. A negative one fails an assertion.
// The tables start with the number of each expert's choices. The rest is the library's own.
void route(const std::int64_t* choices, const Routing& routing, cudaStream_t stream);

// Copies each token to its rows, and zeros to the padding.
void gather_rows(const MatrixView& tokens, const MatrixView& rows, const Routing& routing,
                 cudaStream_t stream);

// The reverse: each token gets the sum of its rows.
void sum_rows(const MatrixView& rows, const MatrixView& tokens, const Routing& routing,
              cudaStream_t stream);

// One matrix for each expert.
struct ExpertMatrices {
  MatrixView first;
  std::int64_t stride = 0;  // To the next one, in elements: a positive multiple of 8.
};

// out = rows @ weights + bias, with each row's own expert. `bias` is null, or contiguous
// [experts, n] and aligned to 16 bytes.
void grouped_gemm(const MatrixView& rows, const ExpertMatrices& weights, const void* bias,
                  const MatrixView& out, const Routing& routing, cudaStream_t stream);

// out = left.T @ right, over each expert's own rows. It is 0 for an expert with none. In the
// padding, both must be finite, and one of them 0. `out` is stored by rows.
void grouped_gemm_over_rows(const MatrixView& left, const MatrixView& right,
                            const ExpertMatrices& out, const Routing& routing, cudaStream_t stream);

// hidden = weight * f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset)
//
// The down projection is linear, so a row can take its choice's weight here. Its result then need
// not be kept for the weight's gradient.
struct ExpertGate {
  Activation activation = Activation::kSilu;
  bool interleaved = false;  // A row is gate, up, gate, up, in place of all gates, then all ups.
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

// Results are 0 in the padding.
struct GatedRows {
  MatrixView gate_up;              // Twice as wide as `hidden`.
  const float* weights = nullptr;  // Contiguous [tokens, top_k].
  MatrixView hidden;
};

void gate_forward(const GatedRows& call, const ExpertGate& gate, const Routing& routing,
                  cudaStream_t stream);

// `hidden` comes with its gradient, and gets the forward pass's result again. `grad_weights` is
// left as it is for a choice with no row.
void gate_backward(const GatedRows& call, const MatrixView& grad_gate_up, float* grad_weights,
                   const ExpertGate& gate, const Routing& routing, cudaStream_t stream);

}  // namespace tilewave
