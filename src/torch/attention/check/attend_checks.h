// What makes the arguments of tilewave.attention() invalid. All of it is known on the host.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "attention/launch.h"

namespace tilewave::binding {

// For q, k and v as the caller gave them.
std::optional<std::string> why_ranks_are_invalid(const Operands& operands);

// For q, k and v as 4-D tensors. Lengths and sinks may have any dtype of their kind.
std::optional<std::string> why_operands_are_invalid(const Operands& operands);

// Whether a transform of torch.func has wrapped `tensor`, which then has no storage of its own.
inline bool is_transformed(const at::Tensor& tensor) {
  return tensor.key_set().has_any(
      c10::DispatchKeySet({c10::DispatchKey::FuncTorchGradWrapper,
                           c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::Functionalize}));
}

// Whether the host can read the entries of `starts`, if need be after a wait.
bool is_readable(const at::Tensor& starts);

// The entries of `starts`, for which it waits if they are on a device. Throws unless they rise from
// 0 or more to `tokens` or less.
std::vector<std::int64_t> checked_starts(const char* name, const at::Tensor& starts,
                                         std::int64_t tokens);

}  // namespace tilewave::binding
