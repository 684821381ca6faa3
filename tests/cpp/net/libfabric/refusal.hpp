// An assertion on the text of a start-up failure.
#pragma once

#include <gtest/gtest.h>

#include <exception>
#include <initializer_list>
#include <string_view>

namespace shuttle::test {

/// Whether `action` throws, with all of the phrases in its message.
template <typename Action>
testing::AssertionResult refuses(Action action, std::initializer_list<std::string_view> phrases) {
  try {
    action();
  } catch (const std::exception& error) {
    for (const std::string_view phrase : phrases) {
      if (std::string_view(error.what()).find(phrase) != std::string_view::npos) continue;
      return testing::AssertionFailure() << '"' << phrase << "\" is not in: " << error.what();
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace shuttle::test
