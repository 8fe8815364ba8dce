#include "io/archive_reader.h"

#include <utility>

#include "core/files/untrusted_text.h"
#include "core/hash.h"

namespace tare {

using archive::bytes_in;

ArchiveReader::ArchiveReader(ByteSource source, std::shared_ptr<Base> base)
    : source_(std::move(source)),
      base_(std::move(base)),
      index_(read_archive_index(source_)),
      cuts_(cut_into_chunks(index_.header_bytes, {})) {
  Workspace space;
  for (int64_t chunk = 0; chunk < std::ssize(cuts_); ++chunk) {
    const auto text = space.output.first(cuts_[chunk].size);
    decode(chunk, text, space);
    layout_.text.append(reinterpret_cast<const char*>(text.data()), text.size());
  }
  layout_.header = parse_safetensors_header(layout_.text, index_.data_bytes, source_.origin);
  first_chunks_.push_back(std::ssize(cuts_));
  for (const SafetensorsHeader::Entry& entry : header().entries) {
    first_chunks_.push_back(first_chunks_.back() + count_cuts(entry.end - entry.begin));
  }
  if (first_chunks_.back() != std::ssize(index_.chunks)) {
    fail("{} is damaged: its tensors need {} chunks, and it has {}", source_.origin,
         first_chunks_.back(), index_.chunks.size());
  }
  cuts_ = cut_into_chunks(index_.header_bytes, header().entries);
}

int64_t ArchiveReader::stored_bytes(int tensor) const {
  int64_t bytes = 0;
  for (int64_t chunk = first_chunks_[tensor]; chunk < first_chunks_[tensor + 1]; ++chunk) {
    bytes += index_.chunks[chunk].size;
  }
  return bytes;
}

void ArchiveReader::require_safetensors() const {
  if (!index_.is_opaque) return;
  fail("{} holds a pickle or GGUF, and no safetensors file: unpack it", source_.origin);
}

void ArchiveReader::require_base() const {
  if (!index_.base || base_) return;
  throw MissingBase(
      fmt::format("{} holds differences from {}: give that model as the base (--base)",
                  source_.origin, quote(index_.base->name)));
}

void ArchiveReader::require_same_base(ChunkWorkers& workers) const {
  require_base();
  if (index_.base && base_->fingerprint(workers) != index_.base->fingerprint) {
    refuse_base("its tensors differ");
  }
}

void ArchiveReader::refuse_base(std::string_view cause) const {
  fail("{} holds differences from {}, and {} is not that base: {}", source_.origin,
       quote(index_.base->name), base_->origin(), cause);
}

void ArchiveReader::decode(int64_t chunk, std::span<std::byte> values, Workspace& space) const {
  const ArchiveIndex::Chunk& entry = index_.chunks[chunk];
  const Cut& cut = cuts_[chunk];
  const bool is_header = cut.tensor == Cut::kHeader;
  const auto stored = bytes_in(source_.view(entry.position, space.input.first(entry.size)));
  archive::Decoded decoded;
  try {
    archive::require(tare::checksum(stored) == entry.checksum, "the checksum is wrong");
    decoded = space.coder.decode(stored, bytes_in(values));
    archive::require(!decoded.base_checksum || (index_.base && !is_header),
                     "it holds differences from nothing");
  } catch (const archive::Malformed& fault) {
    fail("{} is damaged in {}, in the chunk at byte {}: {}", source_.origin,
         is_header ? "its header" : quote(header().entries[cut.tensor].name), entry.position,
         fault.what());
  }
  if (decoded.base_checksum && base_) add_base(cut, decoded, values, space);
}

void ArchiveReader::add_base(const Cut& cut, const archive::Decoded& decoded,
                             std::span<std::byte> values, Workspace& space) const {
  const std::string& name = header().entries[cut.tensor].name;
  const TensorSource* tensor = base_->find(name, cut.offset + cut.size);
  if (tensor == nullptr) refuse_base(quote(name) + " is missing or too small");
  const auto base = space.base.first(cut.size);
  tensor->read(cut.offset, base);
  if (!decoded.add(bytes_in(base), bytes_in(values))) refuse_base(quote(name) + " differs");
}

void ArchiveReader::read(int tensor, int64_t offset, std::span<std::byte> into,
                         Workspaces& workspaces) const {
  require_base();
  while (!into.empty()) {
    const int64_t chunk = first_chunks_[tensor] + offset / int64_t{archive::kChunkBytes};
    const Cut& cut = cuts_[chunk];
    const int64_t size = std::min(cut.offset + cut.size - offset, std::ssize(into));
    const Workspace::Key key = {index_.chunks[chunk].checksum, cut.size};
    Workspaces::Loan loan(workspaces, size == cut.size ? Workspace::Key() : key);
    Workspace& space = *loan;
    if (size == cut.size) {
      decode(chunk, into.first(size), space);
    } else {
      const auto values = space.output.first(cut.size);
      if (space.held != key) {
        space.held = {};
        decode(chunk, values, space);
        space.held = key;
      }
      std::ranges::copy(values.subspan(offset - cut.offset, size), into.begin());
    }
    offset += size;
    into = into.subspan(size);
  }
}

template <class Task>
void ArchiveReader::for_each_chunk(ChunkWorkers& workers, const Task& task) const {
  const int64_t first = first_chunks_.front();
  workers.run(std::ssize(cuts_) - first, [&](int64_t index, Workspace& space) {
    task(first + index, space);
    return cuts_[first + index].size;
  });
}

void ArchiveReader::unpack(ChunkWorkers& workers, const ByteSink& sink) const {
  require_same_base(workers);
  for_each_chunk(workers, [&](int64_t chunk, Workspace& space) {
    const auto values = space.output.first(cuts_[chunk].size);
    decode(chunk, values, space);
    sink(data_start() + position_of(cuts_[chunk], layout_), values);
  });
  const std::string start = layout_.start();
  sink(0, std::as_bytes(std::span(start)).first(data_start()));
}

void ArchiveReader::unpack(ChunkWorkers& workers, std::span<std::byte> file) const {
  require_same_base(workers);
  std::memcpy(file.data(), layout_.start().data(), data_start());
  for_each_chunk(workers, [&](int64_t chunk, Workspace& space) {
    const Cut& cut = cuts_[chunk];
    decode(chunk, file.subspan(data_start() + position_of(cut, layout_), cut.size), space);
  });
}

void ArchiveReader::verify(ChunkWorkers& workers) const {
  if (base_) require_same_base(workers);
  for_each_chunk(workers, [&](int64_t chunk, Workspace& space) {
    decode(chunk, space.output.first(cuts_[chunk].size), space);
  });
}

std::vector<TensorSource> tensors_of(const std::shared_ptr<const ArchiveReader>& reader,
                                     const std::shared_ptr<Workspaces>& workspaces) {
  reader->require_safetensors();
  std::vector<TensorSource> tensors;
  for (const SafetensorsHeader::Entry& entry : reader->header().entries) {
    const auto read = [reader, workspaces, tensor = static_cast<int>(tensors.size())](
                          int64_t offset, std::span<std::byte> into) {
      reader->read(tensor, offset, into, *workspaces);
    };
    tensors.push_back({entry.name, entry.dtype, entry.shape, read});
  }
  return tensors;
}

ByteSource opaque_bytes(const std::shared_ptr<const ArchiveReader>& reader) {
  const auto view = [reader, workspaces = std::make_shared<Workspaces>()](
                        int64_t offset, std::span<std::byte> room) {
    const auto& entries = reader->header().entries;
    for (auto left = room; !left.empty();) {
      const auto entry =
          std::ranges::upper_bound(entries, offset, {}, &SafetensorsHeader::Entry::end);
      const int64_t size = std::min(entry->end - offset, std::ssize(left));
      reader->read(static_cast<int>(entry - entries.begin()), offset - entry->begin,
                   left.first(size), *workspaces);
      offset += size;
      left = left.subspan(size);
    }
    return std::span<const std::byte>(room);
  };
  return {reader->origin(), reader->unpacked_bytes(), view};
}

}  // namespace tare
