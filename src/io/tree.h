// Folders as wholes: what one holds, and whether two overlap.
#pragma once

#include <filesystem>
#include <vector>

namespace tare {

/// Paths from the root, in order, so that a folder comes before what it holds.
struct Tree {
  std::vector<std::filesystem::path> folders;
  std::vector<std::filesystem::path> files;
};

/// Follows links, as a Hugging Face cache needs. Leaves out `.git` and unfinished outputs.
Tree list_tree(const std::filesystem::path& root);

/// Throws if `destination` is, holds or lies inside `input`, or anything that `input` links to.
/// `role` is "source" or "base".
void require_apart(const std::filesystem::path& destination, const std::filesystem::path& input,
                   const char* role);

}  // namespace tare
