#include "tools/planned_output.h"

#include <unistd.h>

#include <set>

#include "core/hash.h"
#include "io/archive_index.h"
#include "io/model_files.h"

namespace tare {
namespace {

namespace fs = std::filesystem;

/// Throws if `destination` is, holds or lies inside `input`, or any of its files that is a link.
void require_apart(const fs::path& destination, const fs::path& input, const char* role) {
  const auto check = [&](const fs::path& part) {
    if (lies_within(destination, part) || lies_within(part, destination)) {
      fail("the destination {} overlaps the {} {}", destination.string(), role, part.string());
    }
  };
  check(input);
  if (!is_folder(input)) return;
  std::vector<std::string> notes;
  const Tree tree = list_model(input, notes);
  for (const auto* names : {&tree.folders, &tree.files}) {
    for (const fs::path& name : *names) {
      if (type_of(input / name) == fs::file_type::symlink) check(input / name);
    }
  }
}

/// Returns `destination`, if the plan may be written there.
fs::path checked_destination(const fs::path& destination, const ArchivePlan& plan,
                             const fs::path& base, bool force) {
  if (destination.empty()) fail("the destination's name is empty");
  require_apart(destination, plan.source, "source");
  if (!base.empty()) require_apart(destination, base, "base");
  if (!is_present(destination)) return destination;
  if (is_folder(destination) != plan.is_folder) {
    fail("{} already exists, and is {} folder", destination.string(),
         plan.is_folder ? "not a" : "a");
  }
  if (!force) fail("{} already exists; --force replaces it", destination.string());
  return destination;
}

/// Empty if there is none that can be read: a damaged archive is a good reason to pack again.
Manifest old_manifest(const fs::path& folder) {
  if (!is_present(folder / kManifestFile)) return {};
  try {
    return read_manifest(file_bytes(folder / kManifestFile));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kInput) throw;
    return {};
  }
}

/// False for a copy that somebody has edited since.
bool is_as_written(const fs::path& file, const ManifestEntry& entry) {
  if (entry.kind != ManifestEntry::Kind::kCopy) return entry.kind != ManifestEntry::Kind::kKept;
  ChunkWorkers workers(1, 0);
  return read_copy({file}, workers, {}) == entry;
}

}  // namespace

PlannedOutput::PlannedOutput(const ArchivePlan& plan, const fs::path& destination,
                             const fs::path& base, bool force)
    : plan_(plan), staged_(checked_destination(destination, plan, base, force), force) {
  if (!plan.is_folder) return;
  if (is_present(destination)) plan_replacement(destination);
  create_folder(root(), permissions_of(plan.source));
  for (const fs::path& name : plan.folders) {
    create_folder(root() / name, permissions_of(plan.source / name));
  }
  for (const auto& [name, target, leads_to_archive] : plan.links) {
    if (symlink(target.c_str(), (root() / name).c_str()) != 0) {
      fail_with_errno("create", destination / name);
    }
    using enum ManifestEntry::Kind;
    manifest_[name] = {.kind = leads_to_archive ? kLinkToArchive : kLink, .target = target};
  }
}

// An old file is replaced by its namesake, or else kept. One that would rule the new weights is
// dropped if Tare is known to have written it, and is refused otherwise.
void PlannedOutput::plan_replacement(const fs::path& destination) {
  Tree made{.folders = plan_.folders};
  std::set<fs::path> model_folders;
  for (const ArchivePlan::Link& link : plan_.links) made.links.push_back(link.name);
  for (const ArchivePlan::File& file : plan_.files) {
    made.files.push_back(file.name);
    const fs::path folder = file.name.parent_path();
    if (file.is_coded || names_model_file(file.name)) {
      model_folders.insert({folder, folder / kTemplateFolder});
    }
  }
  const std::vector<fs::path> leaves = made.leaves();
  const std::set<fs::path> new_names(leaves.begin(), leaves.end());
  const std::set<fs::path> new_folders(made.folders.begin(), made.folders.end());
  const Manifest listed = old_manifest(destination);
  const auto is_superseded = [&](const fs::path& name) {
    if (name == kManifestFile) return true;
    if ((names_torch_file(name) || names_gguf(name)) &&
        new_names.contains(name.string() + kArchiveExtension))
      return true;
    const auto entry = listed.find(name);
    return entry != listed.end() && model_folders.contains(name.parent_path()) &&
           (names_model_file(name) || name.extension() == kArchiveExtension) &&
           is_as_written(destination / name, entry->second);
  };
  for (fs::path name : list_tree(destination).leaves()) {
    if (new_names.contains(name)) continue;
    if (is_superseded(name)) {
      dropped_.insert(name);
      continue;
    }
    if (model_folders.contains(name.parent_path()) &&
        (names_model_file(name) || name.filename() == kTemplateFolder)) {
      fail("{} would be left among the new weights: move it away first",
           (destination / name).string());
    }
    while (name.has_parent_path() && !new_folders.contains(name.parent_path())) {
      name = name.parent_path();
    }
    manifest_[name] = {.kind = ManifestEntry::Kind::kKept};
  }
  staged_.require_room(made, dropped_);
}

fs::path PlannedOutput::path_of(const ArchivePlan::File& file) const {
  return plan_.is_folder ? root() / file.name : root();
}

int64_t PlannedOutput::copy(const ArchivePlan::File& file, ChunkWorkers& workers) {
  OutputFile out(path_of(file), permissions_of(file.source));
  manifest_[file.name] =
      read_copy(file, workers, [&](int64_t offset, auto bytes) { out.write(offset, bytes); });
  out.finish();
  return manifest_[file.name].size;
}

int64_t PlannedOutput::commit() {
  std::vector<std::byte> bytes;
  if (plan_.writes_manifest) {
    auto permissions = fs::perms{0666};  // A checksum says something about a private file.
    for (const ArchivePlan::File& file : plan_.files) {
      permissions &= permissions_of(file.source);
      if (file.is_coded) manifest_[file.name] = entry_of_archive(file_bytes(path_of(file)));
    }
    bytes = format_manifest(manifest_);
    OutputFile out(root() / kManifestFile, permissions);
    out.write(bytes);
    out.finish();
  }
  staged_.commit(dropped_);
  return std::ssize(bytes);
}

ManifestEntry read_copy(const ArchivePlan::File& file, ChunkWorkers& workers,
                        const ByteSink& sink) {
  constexpr int64_t kSize = archive::kChunkBytes;
  const ByteSource source = file_bytes(file.source);
  std::vector<uint64_t> checksums(count_cuts(source.size));
  workers.run(std::ssize(checksums), [&](int64_t index, Workspace& space) {
    const int64_t offset = index * kSize;
    const auto piece =
        source.view(offset, space.input.first(std::min(kSize, source.size - offset)));
    checksums[index] = checksum(piece);
    if (sink) sink(offset, piece);
    return std::ssize(piece);
  });
  ManifestEntry entry{ManifestEntry::Kind::kCopy, source.size, tare::checksum(checksums)};
  if (file.listed && *file.listed != entry) refuse_changed(file.source, "has other bytes");
  return entry;
}

}  // namespace tare
