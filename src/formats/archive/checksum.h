// The one checksum of archives.
#pragma once

#include "formats/archive/bytes.h"

namespace tare::archive {

/// XXH3 of 64 bits.
uint64_t checksum(ConstBytes bytes);

}  // namespace tare::archive
