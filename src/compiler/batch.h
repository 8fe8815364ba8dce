// The rows that a plan runs on.
#pragma once

#include <compare>
#include <stdexcept>

#include "kernels/attention/attention.h"

namespace tare {

struct Extent {
  int rows = 0;
  int prefill_rows = 0;  ///< As in MatmulCall.
  int outputs = 0;       ///< The rows of the values that are `outputs_only`.

  auto operator<=>(const Extent&) const = default;
};

/// Operations that need to know more of a batch come with a class that derives from this one.
class Batch {
 public:
  /// Where a cache write goes.
  struct CacheTarget {
    Cache cache;
    const TokenPosition* places = nullptr;
  };

  explicit Batch(Extent extent = {}) : size(extent) {}
  virtual ~Batch() = default;

  [[nodiscard]] virtual CacheTarget target(int /*layer*/, kv::Part /*part*/) const {
    throw std::logic_error("a plan writes to a cache, but its batch has none");
  }

  Extent size;
  /// On the device: the adapter of each row, and of each output. Null if no row has one.
  const int32_t* adapters = nullptr;
  const int32_t* output_adapters = nullptr;
};

}  // namespace tare
