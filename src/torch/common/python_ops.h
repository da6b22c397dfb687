// Operators that the Python package implements, through which the library calls it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <utility>

namespace tilewave::binding {

inline c10::OperatorHandle python_op(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

// Straight to the kernel, so that no dispatch mode or profiler sees the call.
inline c10::IValue call_python(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, stack);
  return stack.empty() ? c10::IValue() : std::move(stack.front());
}

}  // namespace tilewave::binding
