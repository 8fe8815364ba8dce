// Arrays within an error bound: stored once, and read coarsely or finely, in part or whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tare/archive.h"
#include "tare/device.h"
#include "tare/dtype.h"

namespace tare::array {

/// Up to four axes. Only F32 and F64 values lose anything: other types are kept exactly.
struct View {
  void* data = nullptr;
  DType dtype = DType::kF32;
  std::vector<std::int64_t> shape;
  /// In values, and of either sign. Empty for row-major order.
  std::vector<std::int64_t> strides = {};
  /// Where the values lie, and so where the work is done: kCuda is the thread's current GPU.
  Device device = Device::kCpu;
};

/// The most that any value may be off by. Given both, the tighter holds.
struct Bound {
  std::optional<double> abs_error = {};
  /// As a share of the range of the values, apart from NaNs, infinities and fill values.
  std::optional<double> rel_error = {};
};

struct Options {
  /// To write without one loses nothing. To read without one gives all that was stored.
  Bound bound = {};
  /// When writing, a value to keep exactly. Huge ones, such as 1e35, are found without it.
  std::optional<double> fill_value = {};
  int threads = 0;  ///< Zero takes one for each core.
  CUstream_st* stream = nullptr;
};

/// The bytes are the same on every device, for any strides and any number of threads.
TARE_API std::vector<std::byte> compress(const View& values, const Options& options = {});

/// A bound at which an array can be read.
struct Precision {
  double abs_error = 0;
  std::int64_t bytes = 0;  ///< What a read of the whole array takes, apart from the index.
};

struct Info {
  std::string name;  ///< Empty unless it came from a safetensors file.
  DType dtype = DType::kF32;
  std::vector<std::int64_t> shape;
  double range = 0;                   ///< What relative bounds refer to.
  std::vector<Precision> precisions;  ///< From the loosest. Each is ten times the next.
};

/// Stored bytes that lie anywhere, such as in an object store.
struct Source {
  std::string name;  ///< For messages.
  std::int64_t size = 0;
  /// Fills all of `into`. It is called only on the thread that uses the reader.
  std::function<void(std::int64_t offset, std::span<std::byte> into)> read;
};

/// Fetches only what each read needs, and keeps up to 256 MiB of that for later reads. Threads that
/// share a reader take turns.
class TARE_API Reader {
 public:
  /// The bytes must outlive it.
  explicit Reader(std::span<const std::byte> bytes);
  explicit Reader(const std::filesystem::path& file);
  explicit Reader(Source source);
  Reader(Reader&&) noexcept;
  Reader& operator=(Reader&&) noexcept;
  ~Reader();

  /// One, unless the file was packed from safetensors.
  [[nodiscard]] const std::vector<Info>& arrays() const;

  /// Fills `into` with the region of its shape that begins at `origin`, which is empty for zeros.
  /// Returns the bound that the values meet. One tighter than what was stored is refused.
  double read(int array, const View& into, std::span<const std::int64_t> origin = {},
              const Options& options = {});

  /// So far, with the index.
  [[nodiscard]] std::int64_t bytes_read() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Whether a file begins as stored arrays do.
TARE_API bool is_array_file(const std::filesystem::path& file);

/// Packs a .npy or safetensors file, in memory that does not grow with its size. Of `options`, the
/// bound and the fill value apply. A relative bound refers to each tensor's own range.
TARE_API ArchiveSummary pack(const std::filesystem::path& source,
                             const std::filesystem::path& destination, const Options& options,
                             const ArchiveOptions& archive = {});

/// Writes the kind of file that was packed, or a .npy file for what `compress` made.
TARE_API ArchiveSummary unpack(const std::filesystem::path& source,
                               const std::filesystem::path& destination, const Bound& bound = {},
                               const ArchiveOptions& archive = {});

/// Decodes everything, and throws at the first fault.
TARE_API ArchiveSummary verify(const std::filesystem::path& file,
                               const ArchiveOptions& archive = {});

}  // namespace tare::array
