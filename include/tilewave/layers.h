// The layers around attention: norms, rotary embeddings, activations and cross-entropy.
//
// They run on compute capability 8.0 and later. Each call enqueues its work on `stream`, on the
// current device, and never waits for it. Arithmetic is in float32, and results are the same bit
// for bit on every run.
//
// A view is float16, bfloat16 or float32. Its last dimension is a row of adjacent elements, and its
// other strides may be anything. Rows that start and end on multiples of 16 bytes are the fastest.
// No result may overlap itself or another view, unless its comment allows that. An optional view is
// absent if its `data` is null.
//
// Calls throw std::invalid_argument for bad input, and std::runtime_error if CUDA fails or the
// device is too old.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "tilewave/tensor.h"

namespace tilewave {

inline constexpr std::int64_t kMaxLayerWidth = std::int64_t{1} << 23;
inline constexpr std::int64_t kMaxLayerRows = std::int64_t{1} << 30;

// With n = x / sqrt(mean(x^2) + eps) in each row: out = n * (weight_offset + weight) + bias.
struct NormOptions {
  float eps = 1e-6F;
  bool subtracts_mean = false;  // LayerNorm: x less its mean takes the place of x.
  float weight_offset = 0;      // 1 in Gemma.
  bool rounds_normed = false;   // n is rounded to the dtype of x first, as in Llama.
};

struct NormForward {
  TensorView x;
  TensorView out;
  TensorView weight;  // Optional, as is `bias`: one row each. A bias needs `subtracts_mean`.
  TensorView bias;
  // Optional, in the dtype of x: sum = x + residual is stored and normed. Without a residual, `sum`
  // gets a copy of x.
  TensorView residual;
  TensorView sum;
};

struct NormBackward {
  TensorView x;  // What was normed: `sum`, if there was a residual.
  TensorView weight;
  TensorView grad_out;
  TensorView grad_x;       // In the dtype of x. It is the residual's gradient too.
  TensorView grad_weight;  // Optional, as is `grad_bias`.
  TensorView grad_bias;
  TensorView grad_sum;  // Optional, in the dtype of x: added to `grad_x`.
};

void norm_forward(const NormForward& call, const NormOptions& options, cudaStream_t stream);

// On the current device. It is 0 without `grad_weight` and `grad_bias`.
std::size_t norm_backward_workspace_bytes(const NormBackward& call, const NormOptions& options);

void norm_backward(const NormBackward& call, const NormOptions& options, Workspace workspace,
                   cudaStream_t stream);

// The first `rotary_dim` elements of a head turn in pairs, and the rest are copied. A pair (a, b)
// becomes (a cos - b sin, b cos + a sin), where each result reads the tables at its own place.
struct RotaryOptions {
  std::int64_t rotary_dim = 0;
  bool interleaved = false;      // A pair is two neighbours, in place of i and i + rotary_dim / 2.
  bool rounds_products = false;  // Each product is rounded to the dtype of the result.
};

// All are [batch, heads, tokens, dim]. The tables have one dtype, one head, a batch and tokens that
// may be 1, and rotary_dim columns, or half as many: one for each pair.
struct Rotary {
  TensorView x;
  TensorView cos;
  TensorView sin;
  TensorView out;
};

void rotary_forward(const Rotary& call, const RotaryOptions& options, cudaStream_t stream);

// `x` holds the incoming gradient, and `out` gets that of the input. The tables get none.
void rotary_backward(const Rotary& call, const RotaryOptions& options, cudaStream_t stream);

// kGeluTanh is GELU's approximation by tanh, and kGeluSigmoid is x * sigmoid(1.702 x).
enum class Activation : std::uint8_t { kSilu, kGelu, kGeluTanh, kGeluSigmoid };

// out = f(x), or f(x) * up with f(x) rounded to the dtype of `out`.
struct ActivationForward {
  TensorView x;
  TensorView up;  // Optional, in the dtype of x.
  TensorView out;
};

struct ActivationBackward {
  TensorView x;
  TensorView up;
  TensorView grad_out;
  TensorView grad_x;  // In the dtype of x, as is `grad_up`, which goes with `up`.
  TensorView grad_up;
  // Optional, in the dtype of `grad_out`, and it may be that same view: gets the forward pass's
  // result again, which then need not be kept.
  TensorView out{};
};

void activation_forward(const ActivationForward& call, Activation activation, cudaStream_t stream);
void activation_backward(const ActivationBackward& call, Activation activation,
                         cudaStream_t stream);

// kMean divides by the number of labels that are not ignored, so it is NaN if all are.
enum class Reduction : std::uint8_t { kNone, kSum, kMean };

struct CrossEntropyOptions {
  Reduction reduction = Reduction::kMean;
  std::int64_t ignore_index = -100;  // A row with this label has a loss and a gradient of 0.
  float softcap = 0;                 // If not 0, a logit z counts as softcap * tanh(z / softcap).
};

// What the forward pass leaves in device memory for the backward pass.
constexpr std::int64_t cross_entropy_saved_floats(std::int64_t rows) { return 3 * rows + 1; }

// A label that is neither a column nor `ignore_index` ends the kernel with a failed assertion.
struct CrossEntropy {
  TensorView logits;                     // [1, 1, rows, vocabulary]
  const std::int64_t* labels = nullptr;  // One for each row.
  float* saved = nullptr;
  TensorView copy;  // Optional: the forward pass copies the logits here as it reads them.
};

// `loss` and `grad_loss` are one float in device memory, or with kNone one for each row.
// `grad_logits` may be the same view as the logits.
void cross_entropy_forward(const CrossEntropy& call, float* loss,
                           const CrossEntropyOptions& options, cudaStream_t stream);
void cross_entropy_backward(const CrossEntropy& call, const float* grad_loss,
                            const TensorView& grad_logits, const CrossEntropyOptions& options,
                            cudaStream_t stream);

}  // namespace tilewave
