#include "io/tree.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "io/file.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

/// Absolute and without links, as far as it exists.
fs::path resolve(const fs::path& path) {
  std::error_code error;
  const fs::path resolved = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : resolved;
}

/// Compares files rather than names, since a folder can be mounted twice.
bool lies_within(const fs::path& inner, const fs::path& outer) {
  std::error_code ignored;
  for (fs::path path = resolve(inner);; path = path.parent_path()) {
    if (fs::equivalent(path, outer, ignored)) return true;
    if (path == path.parent_path()) return false;
  }
}

}  // namespace

Tree list_tree(const fs::path& root) {
  Tree tree;
  std::set<fs::path> seen;
  for (std::vector<fs::path> waiting = {""}; !waiting.empty();) {
    const fs::path folder = std::move(waiting.back());
    waiting.pop_back();
    if (!seen.insert(resolve(root / folder)).second) {
      fail("links lead to the folder {} more than once", (root / folder).string());
    }
    std::error_code error;
    for (fs::directory_iterator entry(root / folder, error), end; entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      if (name == ".git" || name.starts_with(StagedOutput::kPrefix)) continue;
      std::error_code ignored;
      const bool is_folder = entry->is_directory(ignored);
      (is_folder ? tree.folders : tree.files).push_back(folder / name);
      if (is_folder) waiting.push_back(folder / name);
    }
    if (error) fail("cannot list {}: {}", (root / folder).string(), error.message());
  }
  std::ranges::sort(tree.folders);
  std::ranges::sort(tree.files);
  return tree;
}

void require_apart(const fs::path& destination, const fs::path& input, const char* role) {
  const auto check = [&](const fs::path& part) {
    if (lies_within(destination, part) || lies_within(part, destination)) {
      fail("the destination {} overlaps the {} {}", destination.string(), role, part.string());
    }
  };
  check(input);
  std::error_code ignored;
  if (!fs::is_directory(input, ignored)) return;
  const Tree tree = list_tree(input);
  for (const auto* paths : {&tree.folders, &tree.files}) {
    for (const fs::path& path : *paths) {
      if (fs::is_symlink(input / path, ignored)) check(input / path);
    }
  }
}

}  // namespace tare
