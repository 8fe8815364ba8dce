// libFuzzer's way into the target that TARE_FUZZ_TARGET names.
#include <cstddef>
#include <cstdint>

#include "fuzz/targets.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tare::fuzz::TARE_FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
