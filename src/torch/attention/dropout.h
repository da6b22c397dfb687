// Dropout's random state: drawn from PyTorch's generator, and kept on the device for the backward.
#pragma once

#include <ATen/core/Tensor.h>

#include "tilewave/attention.h"

namespace tilewave::binding {

// Advances the default generator of `device`, which must be the current one.
Dropout draw_dropout(double probability, at::Device device);

// The dropout of the forward pass that wrote `state`.
Dropout repeat_dropout(double probability, const at::Tensor& state, at::Device device);

}  // namespace tilewave::binding
