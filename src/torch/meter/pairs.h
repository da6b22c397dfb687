// Counts the pairs of a query and a key that a mask lets through, on the mask's device.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "meter/device_values.h"
#include "meter/entry.h"

namespace tilewave::binding::meter {

// One value, for all heads. The mask is boolean, additive, or the kernels' summary of one.
DeviceValues count_visible(const at::Tensor& mask, const AttentionSizes& sizes);

// The same for an operator that compiled code may have called. Forward calls share a count only if
// their mask has a name, and a backward call takes that of the forward call with its `query`.
DeviceValues count_for_operator(const at::Tensor& mask, const at::Tensor& query,
                                const AttentionSizes& sizes, bool is_forward);

// Makes an entry's useful work follow such a count, and its executed work too if its kernel skips
// hidden pairs.
void depend_on_pairs(Entry& entry, Flops useful_per_pair, std::function<DeviceValues()> count);

using PassWork = Work (*)(const AttentionSizes&);

inline Work work_per_pair(PassWork pass_work, const AttentionSizes& sizes) {
  return pass_work({1, 1, 1, sizes.head_dim, sizes.value_dim});
}

}  // namespace tilewave::binding::meter
