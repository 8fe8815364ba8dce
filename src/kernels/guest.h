// A device's side of a GuestMatrix, whose arguments have been checked.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "tare/guest_matrix.h"

namespace tare {

/// One thread at a time may use it.
class Guest {
 public:
  virtual ~Guest() = default;

  /// Sends the calls that follow, those of matrix() too, to this executor.
  virtual void enter(const Executor& executor) = 0;
  [[nodiscard]] virtual const PackedMatrix& matrix() const = 0;
  virtual void multiply(const Rows& x, const BFloat16* bias, const Rows& out) = 0;
  virtual void gather(const int32_t* ids, const Rows& out) = 0;
};

namespace cpu {
std::unique_ptr<Guest> make_guest(const Rows& weights, const Allocator& allocator,
                                  const Executor& executor);
}

namespace cuda {
std::unique_ptr<Guest> make_guest(const Rows& weights, const Allocator& allocator,
                                  const Executor& executor);
}

}  // namespace tare
