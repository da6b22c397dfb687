// What the checks of arguments.h share.
#pragma once

#include <array>
#include <cstdint>
#include <sstream>
#include <string>

#include "runtime/require.h"

namespace tilewave::attention {

using Sizes = std::array<std::int64_t, 4>;

// Kernels count rows and tickets in 32 bits, with room for a tile and a grid past the end.
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 30;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  throw_refusal("attention: ", parts...);
}

inline std::string text(const Sizes& values) {
  std::ostringstream list;
  list << '[' << values[0] << ", " << values[1] << ", " << values[2] << ", " << values[3] << ']';
  return list.str();
}

}  // namespace tilewave::attention
