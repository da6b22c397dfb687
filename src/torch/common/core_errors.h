// Gives the core's refusals the type of the binding's own.
#pragma once

#include <c10/util/Exception.h>

#include <stdexcept>

namespace tilewave::binding {

// Runs `work`, which calls the core. Left alone, std::invalid_argument would reach Python as a
// ValueError or as a RuntimeError, depending on the release of torch and on the way in.
template <typename Work>
auto call_core(const Work& work) {
  try {
    return work();
  } catch (const std::invalid_argument& refusal) {
    C10_THROW_ERROR(ValueError, refusal.what());
  }
}

}  // namespace tilewave::binding
