// Checking what is thrown.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "tare/error.h"

namespace tare {

/// Whether `action` throws an Error of one line, which has all of `parts` in it.
template <class Action>
testing::AssertionResult fails_with(const Action& action,
                                    std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    const auto has = [&](std::string_view part) { return message.find(part) != message.npos; };
    if (std::ranges::all_of(parts, has) && !has("\n")) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace tare
