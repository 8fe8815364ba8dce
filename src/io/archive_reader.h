// Reading an archive: any part of a tensor, or the whole file.
#pragma once

#include <memory>
#include <vector>

#include "io/archive_index.h"
#include "io/base.h"
#include "io/chunk_work.h"
#include "io/safetensors.h"

namespace tare {

/// Each chunk is checked before it is decoded. Several threads may use one reader at once.
class ArchiveReader {
 public:
  /// Reads and checks the index and the header alone. `base` may be null.
  explicit ArchiveReader(ByteSource source, std::shared_ptr<Base> base = nullptr);

  [[nodiscard]] const SafetensorsHeader& header() const { return layout_.header; }
  [[nodiscard]] const std::optional<BaseRecord>& base_record() const { return index_.base; }
  [[nodiscard]] int64_t unpacked_bytes() const { return data_start() + index_.data_bytes; }
  [[nodiscard]] bool expects_manifest() const { return index_.beside_manifest; }
  [[nodiscard]] bool is_opaque() const { return index_.is_opaque; }
  [[nodiscard]] const std::string& origin() const { return source_.origin; }
  /// Throws if it holds an opaque file, whose tensors its header does not describe.
  void require_safetensors() const;
  /// What the chunks of a tensor take.
  [[nodiscard]] int64_t stored_bytes(int tensor) const;

  /// Throws MissingBase if the archive has a base, and the reader has none.
  void require_base() const;
  /// Also reads the whole base, and throws unless it is the one that was recorded.
  void require_same_base(ChunkWorkers& workers) const;

  /// Fills `into` with a tensor's bytes from `offset` on.
  void read(int tensor, int64_t offset, std::span<std::byte> into, Workspaces& workspaces) const;

  /// Writes the safetensors file's first bytes last, so that a part of it is never a valid file.
  void unpack(ChunkWorkers& workers, const ByteSink& sink) const;
  /// `file` has unpacked_bytes().
  void unpack(ChunkWorkers& workers, std::span<std::byte> file) const;
  /// Decodes every chunk. Without a base, differences are checked as they are.
  void verify(ChunkWorkers& workers) const;

 private:
  [[nodiscard]] int64_t data_start() const { return index_.is_opaque ? 0 : layout_.data_start(); }
  void decode(int64_t chunk, std::span<std::byte> values, Workspace& space) const;
  void add_base(const Cut& cut, const archive::Decoded& decoded, std::span<std::byte> values,
                Workspace& space) const;
  [[noreturn]] void refuse_base(std::string_view cause) const;

  /// Calls task(chunk, workspace) for each chunk of a tensor.
  template <class Task>
  void for_each_chunk(ChunkWorkers& workers, const Task& task) const;

  ByteSource source_;
  std::shared_ptr<Base> base_;
  ArchiveIndex index_;
  SafetensorsLayout layout_;
  std::vector<Cut> cuts_;
  std::vector<int64_t> first_chunks_;  // Of each tensor, and then the count of all.
};

/// The archive's tensors, in the file's order, which keep the reader and the workspaces alive.
std::vector<TensorSource> tensors_of(const std::shared_ptr<const ArchiveReader>& reader,
                                     const std::shared_ptr<Workspaces>& workspaces);

/// The file that an opaque archive holds, which is decoded as it is read.
ByteSource opaque_bytes(const std::shared_ptr<const ArchiveReader>& reader);

}  // namespace tare
