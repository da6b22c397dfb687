// The other forms of a mask: for PyTorch's kernels, and for a backward pass to keep. The caller may
// refill a boolean mask once the forward pass is queued, as with PyTorch, which keeps a copy.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace tilewave::binding {

// False becomes minus infinity. For cuDNN PyTorch would make it -65504, and a query that sees no
// key would then attend to all of them. Any other mask, or none, stays as it is.
at::Tensor additive_mask(const at::Tensor& mask, const at::Tensor& q);

// The core's MaskSummary travels as int32 [batch, heads, query blocks, key blocks, words].
inline bool is_summary(const at::Tensor& mask) { return mask.scalar_type() == at::kInt; }

// Any other number of words than a dense mask's makes it that of a block-sparse mask, with as many
// slots as fit.
std::optional<std::int64_t> slots_of(const at::Tensor& summary);

// A copy that no compiler drops, unless it needs a gradient.
at::Tensor own_copy(const at::Tensor& tensor);

// The same, at the mask's own size. But each element of an expanded bias has a gradient of its own.
at::Tensor mask_copy(const at::Tensor& mask);

// For the kernels: a boolean mask's summary, which both passes then share, or a copy if that is
// smaller.
at::Tensor kept_mask(const at::Tensor& mask);

// The summary of the mask that keeps apart the sequences of `ids`, which is [batch, tokens], never
// falls along a row, and is not empty.
at::Tensor summary_of_sequences(const at::Tensor& ids);

// A boolean mask for these lengths.
at::Tensor mask_of_summary(const at::Tensor& summary, std::int64_t q_len, std::int64_t kv_len);

}  // namespace tilewave::binding
