// Where records are kept: ROOT/GROUP/RANK.record, with the group in 16 hexadecimal digits.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>

#include "comm/record/format.h"

namespace tare::record {

/// $TARE_RECORD_DIR, or empty.
std::filesystem::path named_root();
/// This user's folder among the temporary files. Throws if another user could write in it.
std::filesystem::path private_root();
/// Removes the records of all but the latest groups that have ended.
void prune(const std::filesystem::path& root);

/// A new record, mapped, and locked for as long as this lives so that `prune` leaves it alone.
class Mapping {
 public:
  /// With an empty `root`, it is memory that no file backs.
  Mapping(const std::filesystem::path& root, const Header& header);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  /// The group's folder.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  /// Shows the record to other machines, if it is on a network file system.
  void share() const;

 private:
  std::filesystem::path folder_;
  std::span<std::byte> bytes_;
  bool is_remote_ = false;
};

}  // namespace tare::record
