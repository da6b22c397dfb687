// Identifies autograd's nodes, also before they are made.
#pragma once

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/function.h>

#include <cstdint>

namespace tilewave::binding {

// Each thread numbers the autograd nodes that it makes, which orders them against whatever else it
// does.
struct NodeId {
  std::uint64_t thread = 0;
  std::uint64_t sequence_nr = 0;

  bool operator==(const NodeId&) const = default;
};

// That of the next node which this thread will make.
inline NodeId next_node_id() {
  return {.thread = at::RecordFunction::currentThreadId(),
          .sequence_nr = at::sequence_number::peek()};
}

inline NodeId id_of(const torch::autograd::Node& node) {
  return {.thread = node.thread_id(), .sequence_nr = node.sequence_nr()};
}

// Unlike no_grad, the forward of an autograd.Function turns forward-mode gradients off too.
inline bool is_in_custom_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

// For a backward pass of `Function`. Compiled autograd runs it outside any node of its own, and
// cannot add a gradient that is undefined.
template <typename Function>
bool is_in_compiled_autograd() {
  using Node = torch::autograd::CppNode<Function>;
  return dynamic_cast<Node*>(torch::autograd::get_current_node().get()) == nullptr;
}

}  // namespace tilewave::binding
