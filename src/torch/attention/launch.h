// The core's entry points, for calls with 4-D tensors. Each runs on the current stream of their
// device, copies a tensor only if the kernels cannot address it, and counts the call as served.
// The caller allocates the results, since each operator has layouts of its own to keep.
#pragma once

#include <array>
#include <cstdint>

#include "attention/call.h"
#include "tilewave/flops.h"

namespace tilewave::binding {

// For a valid call on dense CUDA tensors: the reason for handing it back, or nothing.
Problem why_kernels_refuse(const Call& call);

// `room` holds the parts of `lse` for an operator that has no `state`: see override/lse_room.h.
void launch_forward(const Call& call, const Saved& results, std::uint64_t* room = nullptr);
void launch_backward(const Call& call, const Saved& saved, const Upstream& upstream,
                     const Inputs& results, const std::uint64_t* room = nullptr);

// From a boolean mask to its summary (see masks.h), and back. These count nothing.
void launch_summary(const at::Tensor& mask, const at::Tensor& summary);
void launch_expansion(const at::Tensor& summary, const at::Tensor& mask);

// From int64 ids of [batch, tokens] to the summary of the mask that keeps their sequences apart.
void launch_sequence_summary(const at::Tensor& ids, const at::Tensor& summary);

// Adds the pairs that a summary and the band of `sizes` let through to an int64 scalar.
void launch_pair_count(const at::Tensor& summary, const AttentionSizes& sizes,
                       const at::Tensor& count);

// The two steps of tilewave/block_mask.h. `scores` has a row of int32 for each of its entries.
struct BlockLists {
  std::array<std::int64_t, 4> sizes;
  std::array<std::int64_t, 2> block;
  at::Tensor partial_counts, partial_columns, full_counts, full_columns;
};
void launch_slot_assignment(const BlockLists& lists, const at::Tensor& summary,
                            const at::Tensor& scores);
void launch_slot_summary(const at::Tensor& visible, std::int64_t first, const at::Tensor& scores,
                         const at::Tensor& summary);

}  // namespace tilewave::binding
