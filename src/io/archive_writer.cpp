#include "io/archive_writer.h"

#include <utility>

#include "core/hash.h"
#include "io/opaque_file.h"

namespace tare {

using archive::bytes_in;

namespace {

SafetensorsLayout read_plain_layout(const ByteSource& file) {
  if (is_archive(file)) fail("{} is an archive already", file.origin);
  return read_safetensors_layout(file);
}

}  // namespace

ArchiveWriter::ArchiveWriter(ByteSource file) : source_(std::move(file)) {
  if (const auto members = opaque_members(source_)) {
    is_opaque_ = true;
    layout_.header = opaque_as_tensors(source_, *members);
    layout_.text = format_safetensors_header(layout_.header);
  } else {
    layout_ = read_plain_layout(source_);
  }
  cuts_ = cut_into_chunks(std::ssize(layout_.text), layout_.header.entries);
}

void ArchiveWriter::check(const ByteSource& file) {
  if (!opaque_members(file)) read_plain_layout(file);
}

bool ArchiveWriter::use_base(Base& base, const std::string& name) {
  const auto is_shared = [&](const SafetensorsHeader::Entry& entry) {
    const TensorSource* tensor = base.find(entry.name, 0);
    return tensor != nullptr && tensor->dtype == entry.dtype;
  };
  if (std::ranges::none_of(layout_.header.entries, is_shared)) return false;
  base_ = &base;
  base_name_ = name.empty() ? "base" : name.substr(0, BaseRecord::kMaxNameBytes);
  return true;
}

int64_t ArchiveWriter::most_bytes() const {
  return source_.size + (is_opaque_ ? layout_.data_start() : 0) + 128 * std::ssize(cuts_) +
         2 * int64_t{BaseRecord::kMaxNameBytes};
}

size_t ArchiveWriter::encode(const Cut& cut, Workspace& space, const ChunkRoom& out) const {
  auto values = std::as_bytes(std::span(layout_.text));
  DType dtype = DType::kU8;
  std::span<std::byte> base;
  if (cut.tensor == Cut::kHeader) {
    values = values.subspan(cut.offset, cut.size);
  } else {
    values = source_.view(data_start() + position_of(cut, layout_), space.input.first(cut.size));
    const SafetensorsHeader::Entry& entry = layout_.header.entries[cut.tensor];
    dtype = entry.dtype;
    const auto* tensor = base_ ? base_->find(entry.name, cut.offset + cut.size) : nullptr;
    if (tensor != nullptr && tensor->dtype == dtype) {
      base = space.base.first(cut.size);
      tensor->read(cut.offset, base);
    }
  }
  return space.coder.encode(bytes_in(values), dtype, bytes_in(base), bytes_in(out.first(0)).data());
}

int64_t ArchiveWriter::write(ChunkWorkers& workers, const ByteSink& sink) const {
  const int64_t count = std::ssize(cuts_);
  ArchiveIndex index{.is_opaque = is_opaque_,
                     .header_bytes = std::ssize(layout_.text),
                     .data_bytes = source_.size - data_start(),
                     .beside_manifest = beside_manifest_,
                     .chunks = std::vector<ArchiveIndex::Chunk>(count)};
  if (base_ != nullptr) index.base = {base_name_, base_->fingerprint(workers)};
  sink(0, std::as_bytes(std::span(is_opaque_ ? kOpaqueArchivePreamble : kArchivePreamble)));

  // A chunk's position is known only once those before it are coded. So it waits in a slot until
  // the next round, whose task writes it out and refills the slot.
  const std::vector<ChunkRoom> slots(std::min<int64_t>(workers.round_size(), count));
  const int64_t round = std::ssize(slots);
  int64_t position = kArchivePreamble.size();
  for (int64_t first = 0; first < count + round; first += round) {
    workers.run(round, [&](int64_t slot, Workspace& space) {
      if (const int64_t waiting = first + slot - round; waiting >= 0 && waiting < count) {
        sink(index.chunks[waiting].position, slots[slot].first(index.chunks[waiting].size));
      }
      if (first + slot >= count) return 0;
      ArchiveIndex::Chunk& chunk = index.chunks[first + slot];
      chunk.size = encode(cuts_[first + slot], space, slots[slot]);
      chunk.checksum = tare::checksum(bytes_in(slots[slot].first(chunk.size)));
      return cuts_[first + slot].size;
    });
    for (int64_t chunk = first; chunk < std::min(first + round, count); ++chunk) {
      index.chunks[chunk].position = position;
      position += index.chunks[chunk].size;
    }
  }
  const std::vector<std::byte> end = format_archive_index(index);
  sink(position, end);
  return position + std::ssize(end);
}

}  // namespace tare
