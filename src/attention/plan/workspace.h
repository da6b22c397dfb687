// How a call's workspace is divided.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/integers.h"

namespace tilewave::attention {

struct Region {
  std::size_t offset = 0;
  std::size_t bytes = 0;  // 0 if the call does without it.
};

inline constexpr int kCacheLineBytes = 128;

// Hands out regions, one after the other.
class Divider {
 public:
  template <class T>
  Region take(std::int64_t count, int alignment = 16) {
    if (count == 0) return {};
    const Region region{.offset = ceil_div(bytes_, alignment) * alignment,
                        .bytes = sizeof(T) * count};
    bytes_ = region.offset + (ceil_div(region.bytes, 16) * 16);
    return region;
  }

  std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

}  // namespace tilewave::attention
