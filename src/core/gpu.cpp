#include "core/gpu.h"

#include "core/cuda_check.h"
#include "core/error.h"

namespace tare {
namespace {

/// No kernel that asks for much shared memory declares more than this of its own.
constexpr int kStaticSharedBytes = 3 << 10;

void require_device() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "reading the driver's version");
    if (driver == 0) fail("no NVIDIA driver is installed");
    fail("the NVIDIA driver supports CUDA {}.{}, and this build of Tare needs {}", driver / 1000,
         driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    fail("no GPU is visible to CUDA");
  }
  check(status, "looking for a GPU");
}

int current_device() {
  int index = 0;
  check(cudaGetDevice(&index), "asking for the current GPU");
  return index;
}

/// The pool packs small matrices together, where cudaMalloc would round each up to 2 MiB.
Buffer allocate_pooled(const Gpu& gpu, int64_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMallocAsync(&data, bytes, gpu.stream.get());
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    fail("cannot allocate {} of GPU memory: {} is free", describe_bytes(bytes),
         describe_bytes(gpu.free_bytes()));
  }
  check(status, "allocating GPU memory");
  return {data, bytes, [owner = gpu.stream](void* used) { cudaFreeAsync(used, owner.get()); }};
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}", doing, cudaGetErrorString(status));
}

Gpu::Gpu(Allocator lender) : allocator(std::move(lender)) {
  require_device();
  index_ = current_device();
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index_), "reading the GPU's properties");
  name = properties.name;
  multiprocessors = properties.multiProcessorCount;
  shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin) - kStaticSharedBytes;
  cache_bytes = properties.l2CacheSize;
  if (properties.major < 8) {
    fail("{} has compute capability {}.{}; Tare needs 8.0 or later", name, properties.major,
         properties.minor);
  }
  overlaps_launches = kernel_architecture() >= 90;
}

Gpu::Gpu() : Gpu(Allocator()) {
  cudaStream_t created = nullptr;
  check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
  // Deleters cannot throw. A device that has failed has said so to an earlier call.
  stream.reset(created, [](cudaStream_t finished) {
    cudaStreamSynchronize(finished);
    cudaStreamDestroy(finished);
  });
}

void Gpu::borrow(CUstream_st* lent) {
  if (const int current = current_device(); current != index_) {
    fail("the matrix is on GPU {}, but the current one is GPU {}", index_, current);
  }
  stream = {std::shared_ptr<void>(), lent};  // Owns nothing.
}

int64_t Gpu::free_bytes() const {
  check(cudaStreamSynchronize(stream.get()), "running kernels");  // Returns what has been freed.
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  return quota.left_of(static_cast<int64_t>(free));
}

Buffer Gpu::allocate(int64_t bytes) {
  if (bytes == 0) return {};
  const auto pooled = [this](int64_t wanted) { return allocate_pooled(*this, wanted); };
  Buffer buffer = allocator ? allocator(bytes) : quota.take(bytes, pooled);
  check(cudaMemsetAsync(buffer.as(), 0, bytes, stream.get()), "clearing GPU memory");
  return buffer;
}

Buffer Gpu::allocate_pinned(int64_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "allocating pinned memory");
  return {data, bytes, [](void* used) { cudaFreeHost(used); }};
}

void Gpu::upload(void* to, std::span<const std::byte> from) {
  if (from.empty()) return;
  check(cudaMemcpyAsync(to, from.data(), from.size(), cudaMemcpyHostToDevice, stream.get()),
        "copying to the GPU");
}

void Gpu::download(std::span<std::byte> to, const void* from) {
  if (!to.empty()) {
    check(cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, stream.get()),
          "copying from the GPU");
  }
  synchronize();
}

void Gpu::copy(void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()), "copying memory");
}

void Gpu::copy_rows(const Rows& to, const Rows& from) {
  const size_t size = bytes_of(from.dtype);
  check(cudaMemcpy2DAsync(to.data, to.stride * size, from.data, from.stride * size,
                          from.width * size, from.count, cudaMemcpyDefault, stream.get()),
        "copying a matrix");
}

void Gpu::synchronize() { check(cudaStreamSynchronize(stream.get()), "running kernels"); }

std::function<void()> Gpu::record(const std::function<void()>& launches) {
  check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "starting a graph");
  cudaGraph_t captured = nullptr;
  try {
    launches();
  } catch (...) {
    if (cudaStreamEndCapture(stream.get(), &captured) == cudaSuccess) cudaGraphDestroy(captured);
    throw;
  }
  check(cudaStreamEndCapture(stream.get(), &captured), "ending a graph");
  const std::shared_ptr<CUgraph_st> graph(captured, cudaGraphDestroy);
  cudaGraphExec_t instance = nullptr;
  check(cudaGraphInstantiate(&instance, captured), "instantiating a graph");
  return [executable = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy),
          owner = stream] {
    check(cudaGraphLaunch(executable.get(), owner.get()), "launching a graph");
  };
}

Event::Event() {
  cudaEvent_t created = nullptr;
  check(cudaEventCreateWithFlags(&created, cudaEventDisableTiming), "creating an event");
  event_.reset(created, cudaEventDestroy);
}

void Event::record(Gpu& gpu) {
  check(cudaEventRecord(event_.get(), gpu.stream.get()), "recording an event");
}

void Event::wait() const { check(cudaEventSynchronize(event_.get()), "running kernels"); }

void Event::hold_back(Gpu& gpu) const {
  check(cudaStreamWaitEvent(gpu.stream.get(), event_.get()), "waiting for another stream");
}

}  // namespace tare
