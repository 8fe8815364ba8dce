// A folder into which several processes write archives, and which appears only when it is whole.
#pragma once

#include <filesystem>
#include <memory>

#include "tare/error.h"

namespace tare::train {

/// One process has it. Whatever is not committed is removed, after a kill by the next writer.
class TARE_API CheckpointFolder {
 public:
  /// `destination` must be absent or an empty folder, or with `replace` a packed one.
  CheckpointFolder(const std::filesystem::path& destination, bool replace);
  ~CheckpointFolder();

  /// Where to write the archives.
  [[nodiscard]] std::filesystem::path path() const;
  /// Lists them in a manifest, and gives the folder its name.
  void commit();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tare::train
