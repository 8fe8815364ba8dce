// Packing a safetensors or opaque file. The bytes depend on neither the processor nor the threads.
#pragma once

#include <string>

#include "io/archive_index.h"
#include "io/base.h"
#include "io/byte_source.h"
#include "io/chunk_work.h"
#include "io/safetensors.h"

namespace tare {

class ArchiveWriter {
 public:
  /// Reads and checks the header alone. Of an opaque file it also samples each member.
  explicit ArchiveWriter(ByteSource file);
  /// Throws what the constructor would.
  static void check(const ByteSource& file);

  [[nodiscard]] bool is_opaque() const { return is_opaque_; }
  /// Lets a reader tell that the folder's manifest has been lost.
  void mark_beside_manifest() { beside_manifest_ = true; }

  /// Stores differences from `base` wherever they are smaller, and records it under `name`.
  /// Does nothing, and returns false, if the base has no tensor of the same name and type.
  bool use_base(Base& base, const std::string& name);

  [[nodiscard]] int64_t unpacked_bytes() const { return source_.size; }
  /// The archive will have no more.
  [[nodiscard]] int64_t most_bytes() const;
  /// Returns the size.
  int64_t write(ChunkWorkers& workers, const ByteSink& sink) const;

 private:
  [[nodiscard]] int64_t data_start() const { return is_opaque_ ? 0 : layout_.data_start(); }
  size_t encode(const Cut& cut, Workspace& space, const ChunkRoom& out) const;

  ByteSource source_;
  SafetensorsLayout layout_;
  std::vector<Cut> cuts_;
  bool is_opaque_ = false;
  bool beside_manifest_ = false;
  Base* base_ = nullptr;
  std::string base_name_;
};

}  // namespace tare
