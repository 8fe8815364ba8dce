#include "tare/checkpoint_folder.h"

#include "core/error.h"
#include "core/files/file.h"
#include "io/manifest.h"

namespace tare::train {

namespace fs = std::filesystem;

struct CheckpointFolder::State {
  State(const fs::path& destination, bool replace) : staged(destination, replace) {}

  StagedOutput staged;
  StagedOutput::Names old_files;
};

CheckpointFolder::CheckpointFolder(const fs::path& destination, bool replace) {
  const bool exists = is_present(destination);
  if (exists && !is_folder(destination)) fail("{} is not a folder", destination.string());
  const bool is_taken = exists && !list_folder(destination).empty();
  if (is_taken && !replace) {
    fail("{} already exists; overwrite=True replaces it", destination.string());
  }
  state_ = std::make_unique<State>(destination, exists);
  create_folder(path());
  if (!is_taken) return;
  if (!is_present(destination / kManifestFile)) {
    fail("{} holds something other than a checkpoint, and is not replaced", destination.string());
  }
  // The old checkpoint may be of more ranks. Files that others put beside it stay.
  for (const auto& [name, entry] : read_manifest(file_bytes(destination / kManifestFile))) {
    if (entry.kind == ManifestEntry::Kind::kArchive) state_->old_files.insert(name);
  }
}

CheckpointFolder::~CheckpointFolder() = default;

fs::path CheckpointFolder::path() const { return state_->staged.path(); }

void CheckpointFolder::commit() {
  Manifest manifest;
  for (const fs::path& name : list_tree(path()).files) {
    manifest[name] = entry_of_archive(file_bytes(path() / name));
    state_->old_files.erase(name);
  }
  OutputFile file(path() / kManifestFile);
  file.write(format_manifest(manifest));
  file.finish();
  state_->staged.commit(state_->old_files);
}

}  // namespace tare::train
