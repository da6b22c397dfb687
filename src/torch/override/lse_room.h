// PyTorch's operators have no result for the core's `lse_parts`, so ours keep them behind `lse`, in
// its storage. A backward pass finds them by the storage's size. It has the core check them, since
// ring attention may have merged other keys into `lse` in place.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "attention/call.h"

namespace tilewave::binding {

// A contiguous float tensor, with room behind it if the call has parts.
at::Tensor empty_lse_with_room(c10::IntArrayRef sizes, const Call& call);

// Null unless `lse` has all the entries, and the storage, of such a tensor.
std::uint64_t* room_behind(const at::Tensor& lse, const Call& call);

}  // namespace tilewave::binding
