// Puts a kernel of ours in front of the device's kernel of one of PyTorch's operators.
//
// It runs inside the meter's wrapper, above the device's key. So torch's flash registry, which adds
// and removes kernels at that key, never displaces it, and gets the calls that are handed back.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <string>

#include "attention/counts.h"
#include "common/boxed_arguments.h"
#include "meter/wrappers.h"
#include "override/switch.h"

namespace tilewave::binding {

// Replaces the arguments on the stack by the results, unless it hands the call back.
template <typename OpCall>
bool try_to_serve(const OpCall& call, Pass pass, bool on_cuda, std::size_t arguments,
                  Stack& stack) {
  if (const Problem reason = call.why_handed_back()) {
    count_handed_back(pass, *reason, on_cuda);
    return false;
  }
  if constexpr (requires { call.run(); }) {
    const Stack results = call.run();
    torch::jit::drop(stack, arguments);
    stack.insert(stack.end(), results.begin(), results.end());
  }
  return true;
}

// An `OpCall` is made from the pass, the arguments and the options. It has why_handed_back() and,
// unless that always gives a reason, run(), which returns the operator's results.
template <typename OpCall, typename... Options>
void override_op(const std::string& name, Pass pass, Options... options) {
  const auto run = [=](const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::DispatchKey key = keys.highestPriorityTypeId();
    const bool on_cuda = key == c10::DispatchKey::CUDA;
    if (!on_cuda && key != c10::DispatchKey::CPU) return op.redispatchBoxed(keys, stack);
    if (is_enabled() && try_to_serve(OpCall(pass, Arguments(op.schema(), *stack), options...), pass,
                                     on_cuda, op.schema().arguments().size(), *stack)) {
      return;
    }
    const HandBackScope scope;
    op.redispatchBoxed(keys, stack);
  };
  meter::run_inside_wrapper(c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), ""), run);
}

}  // namespace tilewave::binding
