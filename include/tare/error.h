// The one exception type that Tare throws, and the mark of its public symbols.
#pragma once

#include <stdexcept>

#define TARE_API __attribute__((visibility("default")))

namespace tare {

/// Bad input or a failing device. The message is one line that names the value and the cause.
class TARE_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tare
