// Inductor gives each layer a fresh copy of a mask, and refills its buffers with no change of
// version. So while one of its graphs runs, masks go by names that Python has read off the graph.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "meter/shared_counts.h"

namespace tilewave::binding::meter {

// This thread's next masked forward calls use the masks at these indices, or at -1 an unknown one.
// Mask i is what expression i makes of inputs i. If that is empty, it lasts for these calls alone.
void name_masks(std::vector<std::int64_t> order, const std::vector<std::string>& expressions,
                const std::vector<std::vector<at::Tensor>>& inputs);

void drop_mask_names();

// The states under which the next call's count is shared, if any. The arguments are all else that
// the count depends on.
MaskStates take_named_mask(c10::Device device, const std::vector<std::int64_t>& numbers,
                           const std::string& text = {});

}  // namespace tilewave::binding::meter
