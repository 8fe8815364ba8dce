#include "tare/tensor_file.h"

#include <algorithm>
#include <tuple>

#include "core/buffer.h"
#include "core/files/file.h"
#include "core/files/untrusted_text.h"
#include "core/machine.h"
#include "io/archive_reader.h"
#include "io/archive_writer.h"

namespace tare {
namespace {

OwnedBytes allocate(int64_t bytes) {
  // Asking for the free memory takes longer than coding a small file.
  if (bytes > 1 << 26 && bytes > available_host_bytes()) {
    fail("the result needs {} of memory, but only {} are free", describe_bytes(bytes),
         describe_bytes(available_host_bytes()));
  }
  auto buffer = std::make_shared<Buffer>(allocate_host(bytes));
  return {{buffer->as(), static_cast<size_t>(bytes)}, buffer};
}

}  // namespace

struct TensorFile::State {
  std::vector<Tensor> tensors;
  Metadata metadata;
  std::shared_ptr<const ArchiveReader> archive;
  std::vector<TensorSource> sources;
  int threads = 0;
};

TensorFile::TensorFile(const std::filesystem::path& path, const ArchiveOptions& options) {
  State state{.threads = options.threads};
  ByteSource bytes = file_bytes(path);
  if (tare::is_archive(bytes)) {
    auto base = options.base.empty() ? nullptr : std::make_shared<Base>(options.base);
    state.archive = std::make_shared<ArchiveReader>(std::move(bytes), std::move(base));
    state.sources = tensors_of(state.archive, std::make_shared<Workspaces>());
    state.metadata = state.archive->header().metadata;
  } else {
    const SafetensorsLayout layout = read_safetensors_layout(bytes);
    state.sources = tensors_of(std::move(bytes), layout);
    state.metadata = layout.header.metadata;
  }
  for (int index = 0; const TensorSource& source : state.sources) {
    const int64_t stored = state.archive ? state.archive->stored_bytes(index++) : source.bytes();
    state.tensors.push_back({source.name, source.dtype, source.shape, source.bytes(), stored});
  }
  state_ = std::make_shared<const State>(std::move(state));
}

const std::vector<TensorFile::Tensor>& TensorFile::tensors() const { return state_->tensors; }

const Metadata& TensorFile::metadata() const { return state_->metadata; }

bool TensorFile::is_archive() const { return state_->archive != nullptr; }

std::optional<std::string> TensorFile::base_name() const {
  if (!is_archive() || !state_->archive->base_record()) return std::nullopt;
  return state_->archive->base_record()->name;
}

void TensorFile::read(std::span<const Read> reads) const {
  constexpr int64_t kSize = archive::kChunkBytes;
  std::vector<Read> pieces;
  int64_t bytes = 0;
  for (Read read : reads) {
    if (read.tensor < 0 || read.tensor >= std::ssize(tensors())) {
      fail("there is no tensor {} among {}", read.tensor, tensors().size());
    }
    const Tensor& tensor = tensors()[read.tensor];
    if (read.offset < 0 || std::ssize(read.into) > tensor.bytes - read.offset) {
      fail("{} has no {} bytes at {}", quote(tensor.name), read.into.size(), read.offset);
    }
    bytes += std::ssize(read.into);
    while (!read.into.empty()) {
      const int64_t size = std::min(kSize - read.offset % kSize, std::ssize(read.into));
      pieces.push_back({read.tensor, read.offset, read.into.first(size)});
      read = {read.tensor, read.offset + size, read.into.subspan(size)};
    }
  }
  // No thread outlives the call, so that a process may fork while the file is open.
  ThreadPool pool(useful_threads(state_->threads, bytes));
  pool.run(static_cast<int>(pieces.size()), [&](int index, int /*worker*/) {
    const Read& piece = pieces[index];
    state_->sources[piece.tensor].read(piece.offset, piece.into);
  });
}

void save_tensors(const std::filesystem::path& path, std::vector<TensorView> tensors,
                  const Metadata& metadata, const ArchiveOptions& options) {
  // Wider types come first, which aligns every tensor.
  std::ranges::sort(tensors, {}, [](const TensorView& tensor) {
    return std::tuple<int, const std::string&>(-bits_of(tensor.dtype), tensor.name);
  });
  SafetensorsLayout layout{.header = {.metadata = metadata}};
  std::vector<std::span<const std::byte>> parts(1);
  int64_t offset = 0;
  for (const TensorView& tensor : tensors) {
    const int64_t end = offset + std::ssize(tensor.data);
    layout.header.entries.push_back({tensor.name, tensor.dtype, tensor.shape, offset, end});
    parts.push_back(tensor.data);
    offset = end;
  }
  layout.text = format_safetensors_header(layout.header);
  const std::string start = layout.start();
  parts.front() = std::as_bytes(std::span(start));
  // This checks the tensors as a reader will.
  ArchiveWriter writer(memory_bytes("the tensors for " + quote(path.string()), parts));
  std::optional<Base> base;
  if (!options.base.empty()) writer.use_base(base.emplace(options.base), options.base_name);

  if (!options.force && is_present(path))
    fail("{} already exists; force replaces it", path.string());
  StagedOutput staged(path, options.force);
  OutputFile file(staged.path());
  if (path.extension() == ".safetensors") {
    for (const auto part : parts) file.write(part);
  } else {
    ChunkWorkers workers(options.threads, offset);
    writer.write(workers, [&](int64_t at, auto bytes) { file.write(at, bytes); });
  }
  file.finish();
  staged.commit();
}

OwnedBytes pack_bytes(std::span<const std::byte> safetensors, int threads) {
  const ArchiveWriter writer(memory_bytes("the input", {safetensors}));
  OwnedBytes archive = allocate(writer.most_bytes());
  ChunkWorkers workers(threads, std::ssize(safetensors));
  archive.bytes = archive.bytes.first(writer.write(workers, [&](int64_t offset, auto bytes) {
    std::ranges::copy(bytes, &archive.bytes[offset]);
  }));
  return archive;
}

OwnedBytes unpack_bytes(std::span<const std::byte> archive, int threads) {
  const ArchiveReader reader(memory_bytes("the input", {archive}));
  OwnedBytes file = allocate(reader.unpacked_bytes());
  ChunkWorkers workers(threads, reader.unpacked_bytes());
  reader.unpack(workers, file.bytes);
  return file;
}

}  // namespace tare
