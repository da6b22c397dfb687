// The checks that a call passes before anything is launched. All throw std::invalid_argument.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "attention/plan/request.h"
#include "tilewave/attention.h"

namespace tilewave::attention {

// These look at the options, the inputs q, k and v and `grad_mask`, but at no address.
Request checked_request(const AttentionForward& call);
Request checked_request(const AttentionBackward& call);

// These look at the rest, for a call that has passed those.
void check_memory(const AttentionForward& call);
void check_memory(const AttentionBackward& call);
void check_memory(const MaskSummary& summary);
void check_elements(const char* name, const TensorView& view);

// All the checks of summarise_mask() and expand_mask().
void check_summary_of(const TensorView& mask, const MaskSummary& summary);

MaskShape checked_mask_shape(const MaskSummary& summary, const Shape& shape);
int checked_side(const char* name, std::optional<std::int64_t> size);  // Of a window.
float checked_scale(const AttentionOptions& options, int head_dim);

void check_workspace(Workspace workspace, std::size_t needed_bytes);

}  // namespace tilewave::attention
