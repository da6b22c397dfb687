// What the meter knows of one call.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "meter/device_values.h"
#include "tilewave/flops.h"

namespace tilewave::binding::meter {

enum class Phase : std::uint8_t { kForward, kBackward, kRecompute, kOptimizer };

// How far a count can be trusted.
enum class Basis : std::uint8_t {
  kExact,
  kUnreadMask,     // An upper bound: a mask could not be read, so the pairs that it hides count.
  kUnreadLengths,  // An upper bound: sizes that are held in a tensor could not be read.
  kNoFormula,
};

// The name under which all attention is filed, whichever operators ran it.
inline constexpr std::string_view kAttention = "attention";

// The row of a tally that a call adds to. Its strings last as long as the process.
struct Key {
  std::string_view op;
  std::string_view dtype;
  c10::Device device = c10::kCPU;
  Basis basis = Basis::kExact;
  Phase phase = Phase::kForward;
  bool in_compiled_backward = false;
  std::int64_t module = 0;  // Python's id of the module, or 0.

  bool operator==(const Key&) const = default;
};

// Work that depends on what tensors hold, such as a mask or the lengths of packed sequences.
struct DataDependence {
  std::function<DeviceValues()> values;  // Called once the operator has accepted its arguments.
  std::function<std::optional<Work>(const Integers&)> work;  // None if a mask's count is stale.
  Basis if_unread = Basis::kUnreadLengths;
};

inline DataDependence dependence_on(std::vector<at::Tensor> tensors,
                                    std::function<Work(const Integers&)> work) {
  return {[tensors = std::move(tensors)] { return DeviceValues::of(tensors); }, std::move(work)};
}

struct Entry {
  Key key;
  Work work;  // With a dependence, its upper bound.
  DataDependence dependence = {};
  Flops executed_per_pair = 0;  // For an attention kernel that skips the pairs that a mask hides.
  at::Tensor right = {};  // Of a matrix product: its second operand, which is usually a weight.
  bool is_forward_op = false;  // No derivative uses the operator, so a backward only repeats it.
  bool is_container = false;   // It has only a basis to give. The operators inside it are counted.
};

}  // namespace tilewave::binding::meter
