// Refuses bad input.
#pragma once

#include <sstream>
#include <stdexcept>

namespace tilewave {

// Throws std::invalid_argument, with the parts as its message.
template <class... Parts>
[[noreturn]] void throw_refusal(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw_refusal(parts...);
}

}  // namespace tilewave
