#include "workflows/archive_plan.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "io/archive_index.h"
#include "io/checkpoint.h"
#include "io/file.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

bool is_folder(const fs::path& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

/// macOS leaves the attributes of a file `x` in another, `._x`.
bool is_named(const fs::path& file, std::string_view ending) {
  const std::string name = file.filename();
  return name.ends_with(ending) && !name.starts_with("._");
}

bool names_safetensors(const fs::path& file) { return is_named(file, ".safetensors"); }

bool names_archive(const fs::path& file) { return is_named(file, ".safetensors.tare"); }

/// A folder that is written over may keep other files, but none that would be loaded as weights.
void check_leftovers(const ArchivePlan& plan, const fs::path& destination) {
  std::set<fs::path> names;
  std::set<fs::path> folders;
  for (const ArchivePlan::File& file : plan.files) {
    names.insert(destination / file.name);
    if (file.is_coded) folders.insert(destination / file.name.parent_path());
  }
  for (const fs::path& folder : folders) {
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
      const fs::path& file = entry->path();
      const bool is_weights = names_safetensors(file) || names_archive(file) ||
                              is_named(file, ".safetensors.index.json");
      if (is_weights && !names.contains(file)) {
        fail("{} would be left among the new weights: move it away first", file.string());
      }
    }
  }
}

}  // namespace

ArchivePlan plan_archives(const fs::path& source, Direction direction) {
  if (!is_folder(source)) return {.source = source, .files = {{source, "", true}}};
  Tree tree = list_tree(source);
  ArchivePlan plan{source, true, std::move(tree.folders)};
  for (const fs::path& name : tree.files) {
    ArchivePlan::File file{source / name, name};
    if (direction == Direction::kPack) {
      if (names_archive(name)) fail("{} is an archive already", file.source.string());
      file.is_coded = names_safetensors(name);
      if (file.is_coded) file.name += kArchiveExtension;
    } else {
      file.is_coded = names_archive(name);
      if (file.is_coded) file.name.replace_extension();
    }
    plan.files.push_back(std::move(file));
  }
  if (std::ranges::none_of(plan.files, &ArchivePlan::File::is_coded)) {
    fail("{} holds no {}", source.string(),
         direction == Direction::kPack ? "safetensors file" : "archive (*.safetensors.tare)");
  }
  return plan;
}

void check_destination(const ArchivePlan& plan, const fs::path& destination,
                       const ArchiveOptions& options) {
  if (destination.empty()) fail("the destination's name is empty");
  require_apart(destination, plan.source, "source");
  if (!options.base.empty()) require_apart(destination, options.base, "base");
  for (const ArchivePlan::File& file : plan.files) {
    const fs::path namesake = plan.source / file.name;
    if (plan.is_folder && file.source != namesake && is_present(namesake)) {
      fail("{} and {} would get the same name", file.source.string(), namesake.string());
    }
  }
  if (!is_present(destination)) return;
  if (is_folder(destination) != plan.is_folder) {
    fail("{} already exists, and is {} folder", destination.string(),
         plan.is_folder ? "not a" : "a");
  }
  if (!options.force) fail("{} already exists; --force replaces it", destination.string());
  if (!plan.is_folder) return;
  std::error_code ignored;
  for (const fs::path& name : plan.folders) {
    const fs::path folder = destination / name;
    if (is_present(folder) && !fs::is_directory(fs::symlink_status(folder, ignored))) {
      fail("{} already exists, and is not a folder", folder.string());
    }
  }
  for (const ArchivePlan::File& file : plan.files) {
    const fs::path path = destination / file.name;
    if (is_folder(path)) fail("{} already exists, and is a folder", path.string());
  }
  check_leftovers(plan, destination);
}

fs::path base_of(const ArchivePlan::File& file, const fs::path& base) {
  if (!is_folder(base)) return base;
  const fs::path subfolder = file.name.parent_path();
  fs::path folder = subfolder.empty() ? base : base / subfolder;
  if (!is_folder(folder)) return {};
  if (has_main_checkpoint(folder)) return folder;
  fs::path namesake = folder / file.source.filename();
  if (namesake.extension() == kArchiveExtension) namesake.replace_extension();
  namesake = plain_or_packed(namesake);
  return is_present(namesake) ? namesake : folder;
}

}  // namespace tare
