#include "tools/archive_plan.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/files/file.h"
#include "io/archive_index.h"
#include "io/checkpoint.h"
#include "io/gguf/file.h"
#include "io/model_files.h"
#include "io/torch_zip.h"

namespace tare {
namespace {

namespace fs = std::filesystem;
using EntryKind = ManifestEntry::Kind;

fs::path packed_name(fs::path name) { return name += kArchiveExtension; }
fs::path unpacked_name(fs::path name) { return name.replace_extension(); }

bool is_worth_packing(const fs::path& file) {
  if (names_gguf(file)) return gguf::has_magic(file_bytes(file));
  if (!names_torch_file(file)) return names_safetensors(file);
  const auto members = large_zip_members(file_bytes(file));
  return members && !members->empty();
}

bool is_packed(const fs::path& file) {
  return names_safetensors_archive(file) ||
         (file.extension() == kArchiveExtension &&
          (names_torch_file(file.stem()) || names_gguf(file.stem())));
}

void check_plan(const ArchivePlan& plan, std::string_view coded) {
  if (std::ranges::none_of(plan.files, &ArchivePlan::File::is_coded)) {
    fail("{} holds no {}", plan.source.string(), coded);
  }
  std::set<fs::path> names(plan.folders.begin(), plan.folders.end());
  if (plan.writes_manifest) names.insert(kManifestFile);
  const auto take = [&](const fs::path& name) {
    if (names.insert(name).second) return;
    fail("two files of {} would get the same name, {}", plan.source.string(), name.string());
  };
  for (const ArchivePlan::File& file : plan.files) take(file.name);
  for (const ArchivePlan::Link& link : plan.links) take(link.name);
}

/// What the hub, its client and macOS add to a folder.
bool is_bookkeeping(const fs::path& name) {
  const std::string last = name.filename();
  return last == ".gitattributes" || last == ".DS_Store" || last.starts_with("._") ||
         ("/" + name.string()).find("/.cache/huggingface/") != std::string::npos;
}

/// The manifest of a folder, or those of several packed folders inside it, taken as one.
class Listing {
 public:
  Listing(const fs::path& root, const Tree& tree) {
    std::vector<fs::path> folders = {""};
    folders.insert(folders.end(), tree.folders.begin(), tree.folders.end());
    for (const fs::path& folder : folders) {
      if (covers(folder) || !is_present(root / folder / kManifestFile)) continue;
      manifests_.insert(folder / kManifestFile);
      for (auto& [name, entry] : read_manifest(file_bytes(root / folder / kManifestFile))) {
        entries_.emplace(folder / name, std::move(entry));
      }
    }
  }

  [[nodiscard]] const std::map<fs::path, ManifestEntry>& entries() const { return entries_; }

  [[nodiscard]] bool accounts_for(const fs::path& name) const {
    const auto found = entries_.find(name);
    return found == entries_.end() ? manifests_.contains(name)
                                   : found->second.kind != EntryKind::kKept;
  }

  /// Whether a manifest should list it.
  [[nodiscard]] bool covers(fs::path name) const {
    for (; !name.empty(); name = name.parent_path()) {
      const auto found = entries_.find(name);
      if (found != entries_.end() && found->second.kind == EntryKind::kKept) return false;
      if (manifests_.contains(name.parent_path() / kManifestFile)) return true;
    }
    return false;
  }

 private:
  std::set<fs::path> manifests_;
  std::map<fs::path, ManifestEntry> entries_;
};

void add_listed(ArchivePlan& plan, const fs::path& name, const ManifestEntry& entry) {
  const fs::path path = plan.source / name;
  // Only a real folder will do, so that nothing is ever written through a link.
  const bool has_folder =
      !name.has_parent_path() || std::ranges::binary_search(plan.folders, name.parent_path());
  if (!has_folder || !is_present(path)) refuse_changed(path, "is missing");
  if (entry.kind == EntryKind::kCopy || entry.kind == EntryKind::kArchive) {
    const ByteSource bytes = file_bytes(path);
    if (bytes.size != entry.size) {
      refuse_changed(path, fmt::format("has {} bytes instead of {}", bytes.size, entry.size));
    }
    const bool is_coded = entry.kind == EntryKind::kArchive;
    if (is_coded && entry_of_archive(bytes) != entry) refuse_changed(path, "is another archive");
    plan.files.push_back({path, is_coded ? unpacked_name(name) : name, is_coded, entry});
  } else if (type_of(path) != fs::file_type::symlink || target_of(path).string() != entry.target) {
    refuse_changed(path, "is not the link that it was");
  } else if (entry.kind == EntryKind::kLinkToArchive) {
    plan.links.push_back({unpacked_name(name), unpacked_name(entry.target)});
  } else {
    plan.links.push_back({name, entry.target});
  }
}

}  // namespace

ArchivePlan plan_packing(const fs::path& source) {
  if (!is_folder(source)) {
    ArchivePlan plan{.source = source, .files = {{source, "", true}}};
    if (gguf::parts_of(source).size() > 1) {
      plan.notes.push_back(source.string() + " is one part of a model: its folder has them all");
    }
    return plan;
  }
  ArchivePlan plan{.source = source, .is_folder = true, .writes_manifest = true};
  const Tree tree = list_model(source, plan.notes);
  plan.folders = tree.folders;
  for (const fs::path& name : tree.files) {
    if (is_packed(name)) fail("{} is an archive already", (source / name).string());
    const bool is_coded = is_worth_packing(source / name);
    plan.files.push_back({source / name, is_coded ? packed_name(name) : name, is_coded});
  }
  for (const fs::path& name : tree.links) {
    const fs::path target = target_of(source / name);
    const bool to_archive = names_safetensors(name);
    plan.links.push_back({to_archive ? packed_name(name) : name,
                          to_archive ? packed_name(target) : target, to_archive});
  }
  check_plan(plan, "safetensors file, and no GGUF or PyTorch file");
  return plan;
}

ArchivePlan plan_unpacking(const fs::path& source) {
  if (!is_folder(source)) return {.source = source, .files = {{source, "", true}}};
  std::vector<std::string> notes_on_links;  // They were said when it was packed.
  const Tree tree = list_model(source, notes_on_links);
  ArchivePlan plan{.source = source, .is_folder = true, .folders = tree.folders};
  const Listing listing(source, tree);
  for (const auto& [name, entry] : listing.entries()) {
    if (entry.kind != EntryKind::kKept) add_listed(plan, name, entry);
  }
  for (const fs::path& name : tree.leaves()) {
    if (listing.accounts_for(name)) continue;
    if (listing.covers(name)) {
      if (is_bookkeeping(name)) continue;
      plan.extras.push_back(source / name);
    }
    if (std::ranges::binary_search(tree.files, name)) {
      const bool is_coded = is_packed(name);
      plan.files.push_back({source / name, is_coded ? unpacked_name(name) : name, is_coded});
    } else if (const fs::path target = target_of(source / name); names_safetensors_archive(name)) {
      plan.links.push_back({unpacked_name(name), unpacked_name(target)});
    } else {
      plan.links.push_back({name, target});
    }
  }
  check_plan(plan, "archive (*.safetensors.tare)");
  return plan;
}

void refuse_changed(const fs::path& file, std::string_view difference) {
  fail("{} {}, unlike what was packed; to unpack the folder as it is, delete its {}", file.string(),
       difference, kManifestFile);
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
