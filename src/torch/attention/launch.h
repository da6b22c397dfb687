// The core's entry points, for calls with 4-D tensors. Each runs on the current stream of their
// device, copies a tensor only if the kernels cannot address it, and counts the call as served.
// The caller allocates the results, since each operator has layouts of its own to keep.
#pragma once

#include "attention/call.h"

namespace tilewave::binding {

// For a valid call on dense CUDA tensors: the reason for handing it back, or nothing.
Problem why_kernels_refuse(const Call& call);

void launch_forward(const Call& call, const Saved& results);
void launch_backward(const Call& call, const Saved& saved, const Upstream& upstream,
                     const Inputs& results);

// From a boolean mask to its summary (see masks.h), and back. These count nothing.
void launch_summary(const at::Tensor& mask, const at::Tensor& summary);
void launch_expansion(const at::Tensor& summary, const at::Tensor& mask);

}  // namespace tilewave::binding
