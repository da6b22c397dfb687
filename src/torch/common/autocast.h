// Under autocast our operators run in the low-precision dtype, as PyTorch's own do.
#pragma once

#include <torch/library.h>

#include <string>
#include <vector>

namespace tilewave::binding {

// Has `op` cast its floating-point tensors, except the arguments named in `kept`.
void cast_under_autocast(torch::Library& library, const char* op,
                         const std::vector<std::string>& kept = {});

}  // namespace tilewave::binding
