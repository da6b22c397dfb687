// Checks of what bad input throws.
#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <stdexcept>
#include <string_view>

namespace tilewave::test {

// Whether `call` throws std::invalid_argument with all these words in its message.
template <class Call>
testing::AssertionResult is_refused(const Call& call,
                                    std::initializer_list<std::string_view> words) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    const std::string_view message = error.what();
    for (const std::string_view word : words) {
      if (message.find(word) == std::string_view::npos) {
        return testing::AssertionFailure() << "no \"" << word << "\" in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the call was accepted";
}

}  // namespace tilewave::test
