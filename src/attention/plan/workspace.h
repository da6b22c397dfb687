// How a call's workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/integers.h"

namespace tilewave::attention {

struct Region {
  std::size_t offset = 0;
  std::size_t bytes = 0;      // 0 if the call does without it.
  bool is_in_grad_q = false;  // And not in the workspace: see plan_tiled_backward().
};

inline constexpr int kCacheLineBytes = 128;

// Hands out regions, one after the other.
class Divider {
 public:
  explicit Divider(bool is_of_grad_q = false) : is_of_grad_q_(is_of_grad_q) {}

  template <class T>
  Region take(std::int64_t count, int alignment = 16) {
    if (count == 0) return {};
    const Region region{.offset = ceil_div(bytes_, alignment) * alignment,
                        .bytes = sizeof(T) * count,
                        .is_in_grad_q = is_of_grad_q_};
    bytes_ = region.offset + (ceil_div(region.bytes, 16) * 16);
    return region;
  }

  std::size_t bytes() const { return bytes_; }

 private:
  bool is_of_grad_q_;
  std::size_t bytes_ = 0;
};

}  // namespace tilewave::attention
