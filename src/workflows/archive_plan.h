// Which file becomes which when a file or a folder is packed or unpacked, and whether it may.
#pragma once

#include <filesystem>
#include <vector>

#include "io/tree.h"
#include "tare/archive.h"

namespace tare {

enum class Direction : uint8_t { kPack, kUnpack };

struct ArchivePlan {
  struct File {
    std::filesystem::path source;
    std::filesystem::path name;  ///< Inside the destination. Empty if it is the destination.
    bool is_coded = false;       ///< Or else it is copied.
  };

  std::filesystem::path source;
  bool is_folder = false;
  std::vector<std::filesystem::path> folders;  ///< Inside the source and the destination.
  std::vector<File> files;
};

/// Throws if there is nothing to code, or the result could not be undone.
ArchivePlan plan_archives(const std::filesystem::path& source, Direction direction);

/// Throws unless writing there leaves the inputs, and every file that is not replaced, as they are.
void check_destination(const ArchivePlan& plan, const std::filesystem::path& destination,
                       const ArchiveOptions& options);

/// The checkpoint in `base` that matches a file of the plan: that of the same subfolder, since a
/// pipeline of several models has one in each. Empty if the base has no such subfolder.
std::filesystem::path base_of(const ArchivePlan::File& file, const std::filesystem::path& base);

}  // namespace tare
