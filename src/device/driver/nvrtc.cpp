#include <nvrtc.h>

#include <array>

#include "core/error.h"
#include "device/cuda.h"
#include "device/cuda_library.h"
#include "device/driver/check.h"
#include "device/jit.h"

namespace tare::cuda {
namespace {

struct Nvrtc {
  CudaLibrary library{fmt::format("libnvrtc.so.{}", CUDART_VERSION / 1000), TARE_CUDA_LIBRARY_DIR};
  TARE_IMPORT(library, nvrtcVersion);
  TARE_IMPORT(library, nvrtcGetErrorString);
  TARE_IMPORT(library, nvrtcCreateProgram);
  TARE_IMPORT(library, nvrtcDestroyProgram);
  TARE_IMPORT(library, nvrtcCompileProgram);
  TARE_IMPORT(library, nvrtcGetProgramLogSize);
  TARE_IMPORT(library, nvrtcGetProgramLog);
  TARE_IMPORT(library, nvrtcGetCUBINSize);
  TARE_IMPORT(library, nvrtcGetCUBIN);

  void require(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS)
      fail(ErrorKind::kSystem, "NVRTC failed: {}", nvrtcGetErrorString(result));
  }

  [[nodiscard]] std::string compile(const std::string& source,
                                    const std::string& architecture) const {
    nvrtcProgram program = nullptr;
    require(nvrtcCreateProgram(&program, source.c_str(), "kernel.cu", 0, nullptr, nullptr));
    const std::unique_ptr<nvrtcProgram, decltype(nvrtcDestroyProgram)> destroyed(
        &program, nvrtcDestroyProgram);
    const auto text_of = [&](auto* get_size, auto* get) {
      size_t size = 0;
      require(get_size(program, &size));
      std::string text(size, 0);
      require(get(program, text.data()));
      return text;
    };
    const std::array options = {architecture.c_str(), "--std=c++17", "--fmad=false",
                                "-default-device", "-w"};
    if (nvrtcCompileProgram(program, options.size(), options.data()) != NVRTC_SUCCESS) {
      const std::string log = text_of(nvrtcGetProgramLogSize, nvrtcGetProgramLog);
      fail(ErrorKind::kSystem, "NVRTC could not compile a generated kernel: {}",
           log.substr(0, log.find('\n')));
    }
    return text_of(nvrtcGetCUBINSize, nvrtcGetCUBIN);
  }
};

}  // namespace

std::string compile_kernel(const std::string& source, int capability) {
  const Nvrtc nvrtc;
  int major = 0;
  int minor = 0;
  nvrtc.require(nvrtc.nvrtcVersion(&major, &minor));
  const std::string architecture = fmt::format("--gpu-architecture=sm_{}", capability);
  return dev::cached_code(fmt::format("NVRTC {}.{}\n{}\n{}", major, minor, architecture, source),
                          [&] { return nvrtc.compile(source, architecture); });
}

dev::GeneratedKernel load_kernel(const dev::Device& device, const std::string& source) {
  const Gpu& own = static_cast<const dev::Cuda&>(device).gpu;
  const auto selected = own.select();
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, own.index()),
        "reading the GPU's properties");
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, own.index()),
        "reading the GPU's properties");
  const std::string code = compile_kernel(source, 10 * major + minor);
  // A library belongs to no context, and so serves every GPU of this model.
  cudaLibrary_t library = nullptr;
  cudaKernel_t kernel = nullptr;
  check(cudaLibraryLoadData(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a generated kernel");
  check(cudaLibraryGetKernel(&kernel, library, "kernel"), "loading a generated kernel");
  return [kernel](dev::Device& on, std::span<const int64_t> arguments, int64_t scratch_bytes) {
    const Gpu& gpu = static_cast<dev::Cuda&>(on).gpu;
    const auto again = gpu.select();
    if (scratch_bytes > 32 << 10) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 gpu.shared_bytes),
            "raising a kernel's shared memory");
    }
    const int64_t blocks =
        scratch_bytes > 0 ? arguments[0] : ceil_div(arguments[0], int64_t{kGeneratedWarps});
    void* all = const_cast<int64_t*>(arguments.data());
    check(cudaLaunchKernel(kernel, dim3(blocks), dim3(32 * kGeneratedWarps), &all, scratch_bytes,
                           gpu.stream.get()),
          "launching a generated kernel");
  };
}

}  // namespace tare::cuda
