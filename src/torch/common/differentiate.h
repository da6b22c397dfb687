// Autograd, for use inside a backward pass.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>

#include "common/tensors.h"

namespace tilewave::binding {

// While one is alive, operators make autograd nodes, even inside another operator's kernel.
class WithAutograd {
  c10::InferenceMode leaves_inference_and_kernels_{false};
};

// Autograd's grad(), but any of the tensors may be undefined, as is then its gradient.
Tensors differentiate(const Tensors& outputs, const Tensors& weights, const Tensors& inputs,
                      bool create_graph);

}  // namespace tilewave::binding
