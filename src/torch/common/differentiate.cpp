#include "common/differentiate.h"

#include <torch/csrc/autograd/autograd.h>

#include <cstddef>

namespace tilewave::binding {

Tensors differentiate(const Tensors& outputs, const Tensors& weights, const Tensors& inputs,
                      bool create_graph) {
  Tensors used_outputs, used_weights, used_inputs;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const at::Tensor& output = outputs[index];
    if (!weights[index].defined() || !output.defined() || !output.requires_grad()) continue;
    used_outputs.push_back(output);
    used_weights.push_back(weights[index]);
  }
  Tensors grads(inputs.size());
  if (used_outputs.empty()) return grads;
  for (const at::Tensor& input : inputs) {
    if (input.defined()) used_inputs.push_back(input);
  }
  const Tensors found = torch::autograd::grad(used_outputs, used_inputs, used_weights,
                                              /*retain_graph=*/true, create_graph,
                                              /*allow_unused=*/true);
  for (std::size_t index = 0, next = 0; index < inputs.size(); ++index) {
    if (inputs[index].defined()) grads[index] = found[next++];
  }
  return grads;
}

}  // namespace tilewave::binding
