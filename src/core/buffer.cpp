#include "core/buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace tare {

Buffer allocate_host(int64_t bytes) {
  if (bytes == 0) return {};
  const auto length = static_cast<size_t>(bytes);
  void* data = mmap(nullptr, length, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    fail("cannot allocate {} of host memory: {}", describe_bytes(bytes),
         std::generic_category().message(errno));
  }
  // Huge pages spare a stream of weights its TLB misses. A kernel without them may refuse.
  static_cast<void>(madvise(data, length, MADV_HUGEPAGE));
  return {data, bytes, [length](void* mapped) { munmap(mapped, length); }};
}

Buffer HostArena::allocate(int64_t bytes) {
  if (allocator_) return allocator_(bytes);
  constexpr int64_t kChunkBytes = 128 << 20;
  if (bytes > kChunkBytes / 8) return allocate_host(bytes);
  const int64_t length = round_up(bytes, sysconf(_SC_PAGESIZE));
  if (!chunk_ || used_ + length > kChunkBytes) {
    chunk_ = std::make_shared<Buffer>(allocate_host(kChunkBytes));
    used_ = 0;
  }
  return {chunk_->as() + std::exchange(used_, used_ + length), bytes,
          [chunk = chunk_, length](void* piece) { madvise(piece, length, MADV_DONTNEED); }};
}

}  // namespace tare
