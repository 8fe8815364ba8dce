#include "core/error.h"
#include "kernels/cuda/backend.h"
#include "kernels/guest.h"

namespace tare::cuda {
namespace {

[[noreturn]] void refuse() {
  fail("this build of Tare has no CUDA kernels; install the CUDA toolkit and build it again");
}

}  // namespace

OpenedBackend open_backend(int /*threads*/, const DeviceOptions& /*options*/) { refuse(); }

std::unique_ptr<Guest> make_guest(const Rows& /*weights*/, const Allocator& /*allocator*/,
                                  const Executor& /*executor*/) {
  refuse();
}

}  // namespace tare::cuda
