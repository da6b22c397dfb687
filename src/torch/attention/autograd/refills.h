// Under saved-tensor hooks, autograd does not check whether a saved tensor has been changed in
// place. Programs reuse the buffers of masks and lengths, so attention checks those itself.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "attention/call.h"

namespace tilewave::binding {

// In the forward pass. It keeps none of the tensors' memory alive.
void watch_for_refills(torch::autograd::AutogradContext* context, const Call& call);

// Throws if a hook has given back the very memory that was saved, and that has changed since.
void refuse_refills(torch::autograd::AutogradContext* context, const Call& unpacked);

}  // namespace tilewave::binding
