// Refuses bad input.
#pragma once

#include <sstream>
#include <stdexcept>

namespace tilewave {

// Throws std::invalid_argument, with the parts as its message, unless the rule holds.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace tilewave
