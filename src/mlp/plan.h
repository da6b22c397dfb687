// Checks the calls of mlp.h, and chooses their tiles on the current device.
#pragma once

#include <array>

#include "gemm/tuning.h"
#include "tilewave/mlp.h"

namespace tilewave {

// The one width of the products with an activation.
inline constexpr std::array kWideTiles{kWideTileColumns};

Tiling checked_tiling(const ActivatedProduct& call, bool has_workspace);
Tiling checked_tiling(const ActivatedGradient& call, bool has_workspace);
Tiling checked_tiling(const SumOfProducts& call, bool has_workspace);

}  // namespace tilewave
