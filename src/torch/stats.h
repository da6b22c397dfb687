// The counters behind tilewave.stats(), and strict mode.
#pragma once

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

}  // namespace tilewave::binding
