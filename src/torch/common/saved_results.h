// For an autograd function that saves a result of its own.
//
// A saved-tensor hook may throw, as a checkpoint's does to end each recomputation. Function::apply
// then leaves the node holding the result, and the result holding the node, so neither is freed.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <initializer_list>

namespace tilewave::binding {

// Calls `apply`, whose forward pass sets `results`. If it throws, they let go of their node.
template <typename Apply>
auto apply_saving(std::initializer_list<const at::Tensor*> results, const Apply& apply) {
  try {
    return apply();
  } catch (...) {
    for (const at::Tensor* result : results) {
      if (result->defined() && result->grad_fn())
        torch::autograd::impl::set_gradient_edge(*result, {});
    }
    throw;
  }
}

}  // namespace tilewave::binding
