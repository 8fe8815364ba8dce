#include "formats/archive/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace tare::archive {

uint64_t checksum(ConstBytes bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace tare::archive
