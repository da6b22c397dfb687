// Scaled dot-product attention on Hopper, and its gradients:
//
//   logits = softcap(scale * q k^T) + mask + alibi
//   out    = dropout(softmax(logits)) v
//
//   q and its gradient     [batch, heads,    q_len,  head_dim]
//   k and its gradient     [batch, kv_heads, kv_len, head_dim]
//   v and its gradient     [batch, kv_heads, kv_len, value_dim]
//   out and its gradient   [batch, heads,    q_len,  value_dim]
//   lse and its gradient   [batch, heads,    q_len], contiguous float
//
// These views share one floating-point dtype and pass is_addressable(). `heads` is a multiple of
// `kv_heads`, and query head h reads key head h / (heads / kv_heads). Any size but the last may be
// 0. Results must not overlap themselves, each other or an input; inputs are never written.
//
// A call queues its work on `stream`, on the current device, and returns. It does not allocate or
// wait for the device, may come from any thread, and can be captured in a CUDA graph. Bad arguments
// throw std::invalid_argument before anything is launched. A failed CUDA call, or a device that is
// not supported, throws std::runtime_error.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tilewave/tensor.h"

namespace tilewave {

// Which weights are dropped depends only on the seed, the offset, the call's sizes and its packing.
// A call uses one Philox counter value, offset / 4, so the next call needs an offset larger by 4.
struct Dropout {
  float probability = 0;  // From 0 to 1.
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
  // If given, these are read on the device when the kernel runs, and added to the two above.
  const std::uint64_t* device_seed = nullptr;
  const std::uint64_t* device_offset = nullptr;
};

// A query sees the keys from `left` before its diagonal to `right` after it. Neither is negative.
struct Window {
  std::optional<std::int64_t> left = std::nullopt;
  std::optional<std::int64_t> right = std::nullopt;
};

// Sequences that lie end to end in a batch of 1. Each attends within itself, and nothing that it
// holds, NaN included, reaches another. Sequence i has the queries from q_starts[i] up to
// q_starts[i + 1], and likewise the keys; either may be none. Tokens in no sequence get an `out`
// and gradients of 0, and an `lse` of minus infinity.
//
// Both arrays have count + 1 entries, and are read only on the device. If an entry is negative,
// past the end or less than the one before it, all of `out` and `lse` is NaN and q, k and v get
// gradients of 0.
struct PackedSequences {
  std::int64_t count = 0;
  const std::int32_t* q_starts = nullptr;
  const std::int32_t* kv_starts = nullptr;
};

// ALiBi adds -slope * |key - the query's diagonal key| to each logit. The slopes have no gradient.
struct Alibi {
  const float* slopes = nullptr;  // Device memory: one for each head. Null for no ALiBi.
  bool by_sequence = false;       // Each entry of the batch, or each packed sequence, has its own.
};

struct AttentionOptions {
  bool causal = false;         // No query sees a key after its diagonal.
  std::optional<float> scale;  // Any finite value; 1 / sqrt(head_dim) if not given.

  // [batch, heads, q_len, kv_len], where any size may be 1 instead, with any non-negative strides
  // and no alignment beyond its element's. If it is kBool, true lets a query see a key. Otherwise
  // it is kFloat32 or has q's dtype, and is added to the scaled scores. The usual ways to write
  // "hidden" (-1e9 or less, and -65504, as the mask's dtype rounds them) may hide a key outright,
  // if its row also has an entry of -1024 or more. Applies beside `causal` and `window`, but not to
  // packed sequences.
  std::optional<TensorView> mask;

  Dropout dropout;

  // The gradients are the same, bit for bit, on every run, as the forward pass always is. And no
  // result of one entry of the batch depends on how many others there are.
  bool deterministic = false;

  // With any of the following, q_len and kv_len are at most 2^29.

  Window window;
  // The diagonal ends at a sequence's last query and key, rather than starting at its first.
  bool bottom_right = false;
  std::optional<PackedSequences> packed;

  // Unless it is 0, a scaled score x becomes softcap * tanh(x / softcap). It rules out `grad_mask`.
  float softcap = 0;

  // Null, or a float for each head, in device memory: one more logit in each of its rows, which is
  // neither scaled nor capped, and has no value.
  const float* sinks = nullptr;

  std::optional<MaskSummary> mask_summary;  // In place of a boolean `mask`.

  Alibi alibi;
};

struct AttentionForward {
  TensorView q, k, v;
  AttentionOptions options;

  // Results. `lse` is the natural log of each row's sum of exp(logit), its sink included. For a
  // query that sees no key, `out` is 0 and `lse` is its sink, or else minus infinity.
  TensorView out;
  float* lse = nullptr;
  // Optional. With dropout, receives the seed and the offset that were used, in device memory,
  // unless the call has no scores.
  std::uint64_t* dropout_state = nullptr;
  // Optional: a word for each entry of `lse`, which keeps what a huge one has rounded away. Pass
  // them to the backward pass. They are not written in kFloat32, or if the call has no scores.
  std::uint64_t* lse_parts = nullptr;
};

struct AttentionBackward {
  TensorView q, k, v;
  AttentionOptions options;
  // As the forward pass left them, or as merged from it and from passes over other keys.
  TensorView out;
  const float* lse = nullptr;
  TensorView grad_out;

  // Results.
  TensorView grad_q, grad_k, grad_v;
  // Optional, for an additive mask: contiguous kFloat32 [batch, heads, q_len, kv_len]. Any size may
  // be 1 instead, and the gradient is then summed over that dimension.
  std::optional<TensorView> grad_mask;
  float* grad_sinks = nullptr;  // Optional, with sinks: a float for each head.

  // An optional input. It is ignored in rows whose `lse` is minus infinity.
  const float* grad_lse = nullptr;

  // Lets a call use the memory of a dense `grad_q` in place of some workspace.
  bool borrows_grad_q = false;

  // Optional: as a 16-bit forward pass left them. They stand in for `lse`, which may then be null
  // unless `grad_sinks` is wanted. Without them, rows whose `lse` passes 4,096 (512 in kFloat16)
  // in magnitude are summed again, which is far slower.
  const std::uint64_t* lse_parts = nullptr;
  // Set this if `lse` may be merged. It is then needed, and parts count only if they add up to it.
  bool checks_lse_parts = false;
};

// Whether there are kernels for this head_dim or value_dim: a multiple of 8, from 8 to 512, or to
// 128 in kFloat32.
bool attention_supports_head_dim(std::int64_t head_dim, DType dtype);

// From a kBool mask to its summary, and back.
void summarise_mask(const TensorView& mask, const MaskSummary& summary, cudaStream_t stream);
void expand_mask(const MaskSummary& summary, const TensorView& mask, cudaStream_t stream);

// The workspace that a call needs. It depends on the options and on sizes, strides and dtypes,
// never on addresses, and asks nothing of the device. Only the inputs, with `lse_parts` and
// `checks_lse_parts`, and `grad_mask` need to be set, and with `borrows_grad_q`, also `grad_q`.
std::size_t workspace_bytes(const AttentionForward& call);
std::size_t workspace_bytes(const AttentionBackward& call);

void attention_forward(const AttentionForward& call, Workspace workspace, cudaStream_t stream);
void attention_backward(const AttentionBackward& call, Workspace workspace, cudaStream_t stream);

}  // namespace tilewave
