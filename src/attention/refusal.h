// What the checks of arguments.h share.
#pragma once

#include <array>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace tilewave::attention {

using Sizes = std::array<std::int64_t, 4>;

template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  ((message << "attention: ") << ... << parts);
  throw std::invalid_argument(message.str());
}

inline std::string text(const Sizes& values) {
  std::ostringstream list;
  list << '[' << values[0] << ", " << values[1] << ", " << values[2] << ", " << values[3] << ']';
  return list.str();
}

}  // namespace tilewave::attention
