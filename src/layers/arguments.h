// The checks of the layers' arguments. Each throws std::invalid_argument.
#pragma once

#include "tilewave/layers.h"

namespace tilewave::layers {

void check(const NormForward& call, const NormOptions& options);
void check(const NormBackward& call, const NormOptions& options);
void check(const Rotary& call, const RotaryOptions& options);
void check(const ActivationForward& call, Activation activation);
void check(const ActivationBackward& call, Activation activation);

// `loss` is the loss or its gradient. The forward pass has no `grad_logits`.
void check(const CrossEntropy& call, const float* loss, const TensorView* grad_logits,
           const CrossEntropyOptions& options);

}  // namespace tilewave::layers
