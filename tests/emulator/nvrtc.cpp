// Generated CUDA on the emulator. The system's compiler takes it as C++, after a few definitions.
#include "device/cuda.h"
#include "device/jit.h"
#include "emulator/fibers.h"

namespace tare::cuda {
namespace {

/// As kCudaInCpp declares it.
struct Services {
  const emulator::Position* position;
  void (*meet_block)();
  uint64_t (*shuffle)(uint64_t value, unsigned bit);
  void (*trap)(const char* why);
};

uint64_t shuffle(uint64_t value, unsigned bit) {
  const emulator::Offer* offers =
      emulator::meet_warp({static_cast<uint32_t>(value), static_cast<uint32_t>(value >> 32)});
  const emulator::Offer& other = offers[emulator::position().thread.x % 32 ^ bit];
  return uint64_t{other[1]} << 32 | other[0];
}

constexpr const char* kCudaInCpp = R"(
struct Dim3 { unsigned x, y, z; };
struct Position { Dim3 thread, block; };
struct Services {
  const Position* position;
  void (*meet_block)();
  unsigned long (*shuffle)(unsigned long, unsigned);
  void (*trap)(const char*);
};
static thread_local const Services* services;
thread_local double shared_memory[12 << 10];
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads, blocks)
#define __shared__ thread_local
#define threadIdx services->position->thread
#define blockIdx services->position->block
#define __syncthreads() services->meet_block()
#define __syncwarp() services->shuffle(0, 0)
#define __trap() services->trap("a generated kernel met an index that is out of range")
template <class T>
T __shfl_xor_sync(unsigned, T value, unsigned bit) {
  unsigned long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = services->shuffle(bits, bit);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
#define BOTH(name) double name(double); float name##f(float);
extern "C" {
BOTH(sqrt) BOTH(exp) BOTH(expm1) BOTH(log) BOTH(tanh) BOTH(erf) BOTH(sin) BOTH(cos)
double pow(double, double);
float powf(float, float);
float fmaf(float, float, float);
}
)";

constexpr const char* kEntry = R"(
extern "C" void emulate(const Services* given, const Arguments* arguments) {
  services = given;
  kernel(*arguments);
}
)";

}  // namespace

dev::GeneratedKernel load_kernel(const dev::Device& /*device*/, const std::string& source) {
  using Entry = void(const Services*, const int64_t*);
  auto* entry = reinterpret_cast<Entry*>(
      dev::load_host_symbol(kCudaInCpp + source + kEntry, {"-O1"}, "emulate"));
  return [entry](dev::Device& on, std::span<const int64_t> given, int64_t scratch_bytes) {
    if (scratch_bytes > static_cast<dev::Cuda&>(on).gpu.shared_bytes)
      throw std::logic_error("too much shared memory");
    const int64_t blocks =
        scratch_bytes > 0 ? given[0] : ceil_div(given[0], int64_t{kGeneratedWarps});
    emulator::submit([=, arguments = std::vector(given.begin(), given.end())] {
      const Services services{&emulator::position(), emulator::meet_block, shuffle, emulator::trap};
      emulator::run_grid(blocks, 32 * kGeneratedWarps, 0, [&] {
        emulator::position().has_waited = true;  // It is never launched early.
        entry(&services, arguments.data());
      });
    });
  };
}

}  // namespace tare::cuda
