// The model from which an archive stores its differences.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "io/checkpoint.h"
#include "io/chunk_work.h"
#include "tare/error.h"

namespace tare {

/// An archive needs a base, and was given none.
class MissingBase : public Error {
 public:
  using Error::Error;
};

class Base {
 public:
  /// Opens a checkpoint, plain or packed, that needs no base itself.
  explicit Base(const std::filesystem::path& path);

  [[nodiscard]] const std::string& origin() const { return origin_; }
  /// The tensor of this name, if there is one with at least `bytes`.
  [[nodiscard]] const TensorSource* find(const std::string& name, int64_t bytes) const;
  /// Depends on every tensor, and not on the files that hold them. The first call reads them all.
  uint64_t fingerprint(ChunkWorkers& workers);

 private:
  std::string origin_;
  Checkpoint checkpoint_;
  std::optional<uint64_t> fingerprint_;
};

}  // namespace tare
