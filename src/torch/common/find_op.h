// Calls of our own operators through the dispatcher, so that tracing and autograd see them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <type_traits>

namespace tilewave::binding {

// The operator of this name, whose signature is that of `kKernel`. Keep it in a static variable.
template <auto* kKernel>
auto find_op(const char* name) {
  using Signature = std::remove_pointer_t<decltype(kKernel)>;
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace tilewave::binding
