// Matchers for GoogleMock.
#pragma once

#include <gmock/gmock.h>

#include <string>

#include "tare/error.h"

namespace tare {

inline auto throws_about(const std::string& text) {
  return testing::ThrowsMessage<Error>(testing::HasSubstr(text));
}

}  // namespace tare
