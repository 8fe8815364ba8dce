#include "fuzz/targets.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

#include "codecs/array/index.h"
#include "codecs/prefix/stream.h"
#include "comm/record/finding.h"
#include "core/error.h"
#include "core/hash.h"
#include "io/archive_reader.h"
#include "io/archive_writer.h"
#include "io/converted.h"
#include "io/gguf/translate.h"
#include "io/manifest.h"
#include "io/npy.h"
#include "io/quantised/modules.h"
#include "io/torch_zip.h"
#include "layouts/encodings.h"
#include "llm/models/family.h"
#include "llm/models/generation_config.h"

namespace tare::fuzz {
namespace {

void require(bool promise) {
  if (!promise) std::abort();
}

template <class Parse>
bool accepts(const Parse& parse) {
  try {
    parse();
    return true;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    require(message.size() < 2000);
    require(std::ranges::none_of(message, [](unsigned char byte) { return byte < ' '; }));
    return false;
  }
}

/// A small checkpoint of zeros, which runs out.
class ZeroWeights final : public WeightStore {
 public:
  TensorSource get(const WeightRequest& request) override {
    left_ -= request.shape.size() == 1 ? request.shape[0] : 500;
    if (left_ < 0) fail("no more weights");
    return {request.name, DType::kF32, request.shape,
            [](int64_t, std::span<std::byte> into) { std::ranges::fill(into, std::byte{}); }};
  }
  TensorSource embedding(const std::vector<int64_t>& shape, bool /*tied*/) override {
    return get({kEmbeddingName, shape});
  }
  TensorSource head(const std::vector<int64_t>& shape, bool /*tied*/) override {
    return get({kHeadName, shape});
  }

 private:
  int64_t left_ = 50'000;
};

/// Recomputes each checksum that the sizes in an archive lead to.
void reseal(archive::Bytes file) {
  constexpr size_t kTrailer = 24;
  constexpr size_t kNameSizeAt = 24;
  if (file.size() < kTrailer) return;
  const archive::Bytes trailer = file.last(kTrailer);
  const auto size = archive::FieldReader(trailer).take<uint64_t>();
  if (size >= kNameSizeAt + 2 && size <= file.size() - kTrailer) {
    const archive::Bytes index = file.subspan(file.size() - kTrailer - size, size);
    size_t at = kNameSizeAt + 2 + archive::FieldReader(index.subspan(kNameSizeAt)).take<uint16_t>();
    for (size_t position = kArchivePreamble.size(); at + 12 <= size; at += 12) {
      const size_t stored = archive::FieldReader(index.subspan(at)).take<uint32_t>();
      if (position + stored > file.size()) break;
      archive::FieldWriter{&index[at + 4]}.put(tare::checksum(file.subspan(position, stored)));
      position += stored;
    }
    archive::FieldWriter{&trailer[8]}.put(tare::checksum(index));
  }
  archive::FieldWriter{&trailer[16]}.put(tare::checksum(trailer.first(16)));
}

}  // namespace

bool safetensors(std::string_view input) {
  const auto file = std::as_bytes(std::span(input));
  std::optional<ArchiveWriter> writer;
  if (!accepts([&] { writer.emplace(memory_bytes("fuzz", {file})); })) return false;
  ChunkWorkers workers(1, 0);
  std::vector<std::byte> packed(writer->most_bytes());
  packed.resize(writer->write(workers, [&](int64_t offset, auto bytes) {
    std::ranges::copy(bytes, packed.begin() + offset);
  }));
  std::vector<std::byte> restored(file.size());
  ArchiveReader(memory_bytes("again", {packed})).unpack(workers, restored);
  require(std::ranges::equal(restored, file));
  return true;
}

bool zip(std::string_view input) {
  if (!large_zip_members(memory_bytes("fuzz", {std::as_bytes(std::span(input))}))) return false;
  require(safetensors(input));
  return true;
}

bool gguf(std::string_view input) {
  const ByteSource bytes = memory_bytes("fuzz", {std::as_bytes(std::span(input))});
  return accepts([&] {
    const tare::gguf::Header header = tare::gguf::read_header(bytes);
    require(safetensors(input));
    const tare::gguf::File file(bytes, header);
    for (const auto& [name, tensor] : file.tensors) require(tensor.bytes() < bytes.size);
    tare::gguf::Translated model = tare::gguf::translate(file);
    for (const auto& [name, tensor] : model.checkpoint.tensors) decode_rows(tensor);
    CheckpointWeights weights(std::move(model.checkpoint), "fuzz");
    Model built = Architecture(model.config).build(weights);
    apply_generation_config(model.config, built);
  });
}

bool manifest(std::string_view input) {
  constexpr size_t kChecksumBytes = 8;
  std::vector<uint8_t> file(input.begin(), input.end());
  if (file.size() >= kChecksumBytes) {
    const archive::Bytes body = std::span(file).first(file.size() - kChecksumBytes);
    archive::FieldWriter{body.data() + body.size()}.put(tare::checksum(body));
  }
  const auto bytes = std::as_bytes(std::span(file));
  return accepts([&] {
    const Manifest read = read_manifest(memory_bytes("fuzz", {bytes}));
    for (const auto& [name, entry] : read) {
      const std::filesystem::path path = name;
      require(path.is_relative() && path == path.lexically_normal() && *path.begin() != "..");
    }
    require(std::ranges::equal(format_manifest(read), bytes));
  });
}

bool packed(std::string_view input) {
  std::vector<uint8_t> file(input.begin(), input.end());
  reseal(file);
  return accepts([&] {
    ChunkWorkers workers(1, 0);
    ArchiveReader(memory_bytes("fuzz", {std::as_bytes(std::span(file))})).verify(workers);
  });
}

bool safetensors_header(std::string_view input) {
  constexpr int64_t kDataBytes = 64;
  SafetensorsHeader header;
  if (!accepts([&] { header = parse_safetensors_header(input, kDataBytes, "fuzz"); })) return false;
  int64_t covered = 0;
  for (const auto& entry : header.entries) {
    require(entry.begin == covered);
    covered += TensorSource{entry.name, entry.dtype, entry.shape}.bytes();
  }
  require(covered == kDataBytes);
  const std::string text = format_safetensors_header(header);
  require(text == format_safetensors_header(parse_safetensors_header(text, kDataBytes, "again")));
  return true;
}

bool converted(std::string_view input) {
  return accepts([&] {
    const std::string file = SafetensorsLayout{std::string(input)}.start() + std::string(128, 1);
    const ByteSource bytes = memory_bytes("fuzz", {std::as_bytes(std::span(file))});
    const SafetensorsLayout layout = read_safetensors_layout(bytes);
    Checkpoint checkpoint;
    for (const TensorSource& tensor : tensors_of(bytes, layout)) {
      checkpoint.tensors[tensor.name] = tensor;
    }
    restore_converted(checkpoint, layout.header.metadata, "fuzz");
    for (const auto& [name, tensor] : checkpoint.tensors) {
      if (tensor.encoding.is_plain()) continue;
      require(tensor.bytes() <= 128 && std::ssize(decode_rows(tensor)) == tensor.elements());
    }
  });
}

bool quantised(std::string_view input) {
  constexpr size_t kDataBytes = 512;
  return accepts([&] {
    const size_t end = std::min(input.find('\n'), input.size());
    const auto scheme = read_quantisation(Config::parse(input.substr(0, end), "fuzz"));
    if (!scheme) fail("it is not quantised");
    const std::string header(input.substr(std::min(end + 1, input.size())));
    const std::string file = SafetensorsLayout{header}.start() + std::string(kDataBytes, 0);
    const ByteSource bytes = memory_bytes("fuzz", {std::as_bytes(std::span(file))});
    Checkpoint checkpoint;
    for (const TensorSource& tensor : tensors_of(bytes, read_safetensors_layout(bytes))) {
      checkpoint.tensors[tensor.name] = tensor;
    }
    for (const auto& [name, stored_bytes] : restore_quantised(checkpoint, *scheme, "fuzz")) {
      const TensorSource& matrix = checkpoint.tensors.at(name);
      require(matrix.elements() <= 2 * stored_bytes);
      require(std::ranges::count(decode_rows(matrix), 0.0F) == matrix.elements());
    }
  });
}

bool config(std::string_view input) {
  return accepts([&] {
    const Config config = Config::parse(input, "fuzz");
    ZeroWeights weights;
    Model model = Architecture(config).build(weights);
    apply_generation_config(config, model);
    require(model.graph.nodes().back().width() == model.vocabulary);
    const auto is_finite = [](float value) { return std::isfinite(value); };
    for (const Node& node : model.graph.nodes()) {
      if (const auto* rope = node.op.as<op::RopeTable>()) {
        require(is_finite(rope->scaling.amplitude) && std::ranges::all_of(node.vector, is_finite));
      }
    }
  });
}

bool records(std::string_view input) {
  constexpr int kRanks = 3;
  return accepts([&] {
    record::Job job{.groups = {{}}};
    for (int rank = 0; rank < kRanks; ++rank) {
      std::string file(input.substr(rank * (input.size() / kRanks), input.size() / kRanks));
      if (record::Header header; file.size() >= sizeof header) {
        std::memcpy(&header, file.data(), sizeof header);
        header.checksum = record::checksum_of(header);
        std::memcpy(file.data(), &header, sizeof header);
      }
      const record::Record& read = job.groups[0].records.emplace_back(
          record::read_record(memory_bytes("fuzz", {std::as_bytes(std::span(file))}), 100));
      if (read.header.rank != rank || read.header.ranks != kRanks) fail("of another group");
    }
    for (const std::string& line : record::diagnose(job, 5).evidence) {
      require(std::ranges::all_of(line, [](char byte) { return byte >= ' ' && byte <= '~'; }));
    }
    record::format_timeline(job);
  });
}

bool prefix(std::string_view input) {
  std::vector<uint8_t> stream(input.begin(), input.end());
  uint64_t seal = 0;
  for (size_t at = tare::prefix::kPreambleBytes; at + 12 <= stream.size(); at += 8) {
    const size_t size = archive::FieldReader(std::span(stream).subspan(at)).take<uint32_t>();
    if (size > stream.size() - at - 12) break;
    seal = tare::prefix::chain(seal, std::span(stream).subspan(at + 4, size));
    at += 4 + size;
    archive::FieldWriter{&stream[at]}.put(seal);
  }
  int next = 0;
  int end = 0;
  bool has_states = false;
  const auto on_header = [&](const tare::prefix::Header& header) {
    int64_t channels = 0;
    for (const auto& layer : header.identity.layers) channels += layer.channels();
    if (channels > 4096 || header.identity.state_bytes() > 1 << 20)
      fail("no engine has this shape");
    next = header.first_page;
    end = header.pages();
    has_states = !header.identity.states.empty();
  };
  const auto on_run = [&](const tare::prefix::Run& run) {
    require(run.extent.first == next);
    next = run.extent.end();
    require(run.extent.has_states == (has_states && next == end));
  };
  return accepts([&] {
    tare::prefix::Reader reader({"fuzz", on_header, on_run});
    reader.feed(std::span(stream).first(stream.size() / 2));
    reader.feed(std::span(stream).subspan(stream.size() / 2));
    reader.finish();
    require(next == end);
  });
}

bool arrays(std::string_view input) {
  std::vector<uint8_t> file(input.begin(), input.end());
  const auto seal = [&](int64_t begin, int64_t end) {
    if (end - begin < array::kChecksumBytes) return;
    const auto bytes = std::span(file).subspan(begin, end - begin - array::kChecksumBytes);
    archive::FieldWriter{bytes.data() + bytes.size()}.put(checksum(bytes));
  };
  if (const int64_t end = std::ssize(file) - 8; end >= 0) {
    const auto size = archive::FieldReader(std::span(file).last(8)).take<int64_t>();
    if (size >= 0 && size <= end) seal(end - size, end);
  }
  return accepts([&] {
    const array::Source source = {"fuzz", std::ssize(file), [&](int64_t offset, auto into) {
                                    require(offset + into.size() <= file.size());
                                    std::memcpy(into.data(), file.data() + offset, into.size());
                                  }};
    for (const array::Entry& entry : array::read_index(source)) {
      if (entry.array.shape.volume() > 1 << 20) fail("too large to try");
      for (size_t i = 1; i < entry.offsets.size(); ++i)
        seal(entry.offsets[i - 1], entry.offsets[i]);
    }
    array::Reader reader(source);
    for (int index = 0; const array::Info& info : reader.arrays()) {
      int64_t count = 1;
      for (const int64_t length : info.shape) count *= length;
      std::vector<uint64_t> values(count);
      for (const array::Precision& each : {info.precisions.front(), info.precisions.back()}) {
        const array::View into = {values.data(), info.dtype, info.shape};
        require(reader.read(index, into, {}, {{each.abs_error}}) <= each.abs_error);
      }
      ++index;
    }
  });
}

bool npy(std::string_view input) {
  const ByteSource file = memory_bytes("fuzz", {std::as_bytes(std::span(input))});
  return is_npy(file) && accepts([&] {
           const NpyLayout layout = read_npy_layout(file);
           int64_t bytes = bits_of(layout.dtype) / 8;
           for (const int64_t length : layout.shape) bytes *= length;
           require(std::ssize(layout.start) + bytes == file.size);
         });
}

}  // namespace tare::fuzz
