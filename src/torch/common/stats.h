// The counters behind tilewave.stats(), and strict mode.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

namespace tilewave::binding {

enum class Pass : std::uint8_t { kForward, kBackward };

// What became of a product: alone, or with a collective. Python knows them by position.
enum class Path : std::uint8_t { kGemmServed, kGemmHandedBack, kSignalled, kBaseline, kPlain };

void count_path(Path path);
void count_served(Pass pass);
void count_copy();

// Throws if TILEWAVE_STRICT is on: call it before leaving CUDA tensors to PyTorch.
void refuse_if_strict(Pass pass, const std::string& reason);
void refuse_if_strict(const char* call, const std::string& reason);

// Counts a call that is about to go to PyTorch, unless strict mode refuses it.
void count_handed_back(Pass pass, const std::string& reason, bool on_cuda);

// The same for a forward call of one of our own functions. Tracing it is refused, but not counted.
void count_direct_hand_back(const at::Tensor& q, const std::string& reason);

}  // namespace tilewave::binding
