// The lengths of packed sequences, which may be on the host or on the device.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/call.h"

namespace tilewave::binding {

// Packed tokens [tokens, heads, dim] as a batch of one, [1, heads, tokens, dim].
inline at::Tensor as_batch(const at::Tensor& packed) { return packed.unsqueeze(0).transpose(1, 2); }

// Whether the host can read the entries of `starts`, if need be after a wait.
bool is_readable(const at::Tensor& starts);

// The entries of `starts`, for which it waits if they are on a device. Throws unless they rise from
// 0 or more to `tokens` or less.
std::vector<std::int64_t> checked_starts(const char* name, const at::Tensor& starts,
                                         std::int64_t tokens);

// Turns both lengths of a packed call into int32 on its device, with no wait.
void put_starts_on_device(Call& call);

}  // namespace tilewave::binding
