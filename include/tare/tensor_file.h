// Single tensors from an archive or a safetensors file, and new files from tensors in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tare/archive.h"
#include "tare/dtype.h"
#include "tare/error.h"

namespace tare {

using Metadata = std::map<std::string, std::string>;

/// Any thread may read from it.
class TARE_API TensorFile {
 public:
  struct Tensor {
    std::string name;
    DType dtype = DType::kF32;
    std::vector<std::int64_t> shape;
    std::int64_t bytes = 0;
    std::int64_t stored_bytes = 0;  ///< In this file.
  };

  /// Asks for a tensor's row-major bytes from `offset` on.
  struct Read {
    int tensor = 0;  ///< Its place in tensors().
    std::int64_t offset = 0;
    std::span<std::byte> into;
  };

  /// Reads the header alone. Of the options it uses `base`, which only `read` needs, and `threads`.
  explicit TensorFile(const std::filesystem::path& path, const ArchiveOptions& options = {});

  /// In the order of their data.
  [[nodiscard]] const std::vector<Tensor>& tensors() const;
  [[nodiscard]] const Metadata& metadata() const;
  [[nodiscard]] bool is_archive() const;
  /// The name of the model from which it stores differences, if it does.
  [[nodiscard]] std::optional<std::string> base_name() const;

  /// Decodes only the chunks that are asked for, and shares those of all `reads` among threads.
  void read(std::span<const Read> reads) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

struct TensorView {
  std::string name;
  DType dtype = DType::kF32;
  std::vector<std::int64_t> shape;
  std::span<const std::byte> data;  ///< Row-major.
};

/// Writes an archive, or a plain file if `path` ends in `.safetensors`. It appears only when it is
/// whole. Of the options it uses all but `on_progress`.
TARE_API void save_tensors(const std::filesystem::path& path, std::vector<TensorView> tensors,
                           const Metadata& metadata = {}, const ArchiveOptions& options = {});

}  // namespace tare
