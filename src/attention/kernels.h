// The launches behind the entry points. Each takes a call that has passed its checks.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "attention/plan/plan.h"
#include "attention/plan/request.h"
#include "tilewave/attention.h"
#include "tilewave/block_mask.h"

namespace tilewave::attention {

// What every launch of a call has in common.
struct Launch {
  const AttentionOptions& options;
  const Request& request;
  float scale;
  std::byte* workspace;
  int sm_count;
  cudaStream_t stream;
  std::byte* grad_q = nullptr;

  // Null for a region that the call does without.
  template <class T>
  T* at(Region region) const {
    std::byte* const start = region.is_in_grad_q ? grad_q : workspace;
    return region.bytes > 0 ? reinterpret_cast<T*>(start + region.offset) : nullptr;
  }

  // The factor from a score to its logit. With a soft cap, it multiplies the score's tanh.
  float logit_scale() const { return options.softcap != 0 ? options.softcap : scale; }

  Lengths lengths() const {
    const PackedSequences packed = options.packed.value_or(PackedSequences{});
    return {.q_starts = packed.q_starts,
            .kv_starts = packed.kv_starts,
            .segments = request.segments,
            .q_len = request.shape.q_len,
            .kv_len = request.shape.kv_len,
            .window = request.window};
  }

  Sequences sequences(const PackingPlan::Table& table) const {
    return {.whole = request.whole(), .slots = at<Slot>(table.slots)};
  }
};

// These do nothing for a call without a mask, or without its gradient.
void launch_mask_summary(const Launch& job, const MaskPlan& plan);
void launch_mask_gradient_start(const Launch& job, const AttentionBackward& call,
                                const MaskGradientPlan& plan);
void launch_mask_gradient_end(const Launch& job, const AttentionBackward& call,
                              const MaskGradientPlan& plan);

// Between a boolean mask and a summary that the caller keeps.
void launch_mask_summary(const TensorView& mask, const MaskSummary& summary, cudaStream_t stream);
void launch_mask_expansion(const TensorView& mask, const MaskSummary& summary, cudaStream_t stream);

// Those of tilewave/block_mask.h, for a mask that is not empty.
void launch_slot_assignment(const BlockMask& mask, const MaskSummary& summary, SlotScores* scores,
                            std::int64_t count, cudaStream_t stream);
void launch_slot_summary(const TensorView& visible, std::int64_t first, const SlotScores* scores,
                         const MaskSummary& summary, cudaStream_t stream);
void launch_sequence_summary(const std::int64_t* ids, int batch, int length,
                             const MaskSummary& summary, cudaStream_t stream);
void launch_pair_count(const MaskSummary& summary, const MaskShape& shape, const Span& span,
                       std::int64_t* count, cudaStream_t stream);

// This does nothing unless the sequences are packed. It also clears `tickets`, if that is given.
void launch_packing(const Launch& job, const PackingPlan& plan, unsigned* tickets = nullptr);

void launch_forward(const Launch& job, const AttentionForward& call, const ForwardPlan& plan);
void launch_forward(const Launch& job, const AttentionForward& call, const DecodePlan& plan);
void launch_forward(const Launch& job, const AttentionForward& call, const Float32Plan& plan);
void launch_forward(const Launch& job, const AttentionForward& call, const SmallPlan& plan);
void launch_decode_merge(const Launch& job, const AttentionForward& call, const DecodePlan& plan);

// The 16-bit backward pass is preprocess, a main kernel (narrow up to head dim 128, wide above),
// postprocess if there are float32 sums, and repair in float16.
using BackwardLaunch = void(const Launch& job, const AttentionBackward& call,
                            const BackwardPlan& plan);
BackwardLaunch launch_backward_preprocess, launch_backward_narrow, launch_backward_wide,
    launch_backward_postprocess, launch_backward_repair;
void launch_backward(const Launch& job, const AttentionBackward& call, const SmallPlan& plan);
void launch_backward(const Launch& job, const AttentionBackward& call, const Float32Plan& plan);

// Each row's delta, in the order of `lse`.
struct SinkTerms {
  const float* values = nullptr;  // Null for a call without scores.
  bool are_weighted = false;      // Already times the sink's weight, more exactly than by lse.
};

// This does nothing unless `grad_sinks` is wanted.
void launch_sink_gradient(const Launch& job, const AttentionBackward& call, SinkTerms terms);

// The result of a sum over nothing: zeros in `view`, and in `lse`, if it is given, what the sinks
// alone make it.
void launch_clear(const Launch& job, const TensorView& view, float* lse = nullptr);

}  // namespace tilewave::attention
