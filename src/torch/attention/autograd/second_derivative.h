// The derivative of the backward pass, for which there is no kernel.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "attention/ops.h"

namespace tilewave::binding {

// Takes the gradients of the backward pass's results, where those that it did not make are
// undefined. Returns those of q, k, v, the mask, the sinks, grad_out and grad_lse. It
// differentiates the unfused definition, and for the kernels that is counted as handed back.
std::vector<at::Tensor> second_derivative(Engine engine, const Call& call, const Saved& saved,
                                          const Upstream& upstream, const Inputs& of_gradients);

}  // namespace tilewave::binding
