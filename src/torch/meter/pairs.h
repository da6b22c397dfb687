// Counts the pairs of a query and a key that a mask lets through, on the mask's device.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>

#include "meter/device_values.h"
#include "meter/entry.h"

namespace tilewave::binding::meter {

enum class Reuse : std::uint8_t { kAllowed, kForbidden };

// One value, for all heads. The mask is boolean, additive, or the kernels' summary of one.
// An earlier count is reused only if it was for the same `query` too, if that is given.
DeviceValues count_visible(const at::Tensor& mask, const AttentionSizes& sizes, Reuse reuse,
                           const at::Tensor& query = {});

// Makes an entry's useful work follow such a count, and its executed work too if its kernel skips
// hidden pairs.
void depend_on_pairs(Entry& entry, Flops useful_per_pair, std::function<DeviceValues()> count);

using PassWork = Work (*)(const AttentionSizes&);

inline Work work_per_pair(PassWork pass_work, const AttentionSizes& sizes) {
  return pass_work({1, 1, 1, sizes.head_dim, sizes.value_dim});
}

}  // namespace tilewave::binding::meter
