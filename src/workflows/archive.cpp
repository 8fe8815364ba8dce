#include "tare/archive.h"

#include <optional>

#include "io/archive_reader.h"
#include "io/archive_writer.h"
#include "io/file.h"
#include "io/untrusted_text.h"
#include "workflows/archive_plan.h"

namespace tare {
namespace {

namespace fs = std::filesystem;
using File = ArchivePlan::File;

/// One call of pack, unpack or verify.
class ArchiveJob {
 public:
  ArchiveJob(ArchivePlan plan, Direction direction, const ArchiveOptions& options)
      : plan_(std::move(plan)),
        options_(options),
        total_(check_headers(direction)),
        workers_(options.threads, total_, [this](int64_t bytes) { advance(bytes); }) {}

  /// Calls code(file, sink) for each file that is not simply copied.
  template <class Code>
  ArchiveSummary write(const fs::path& destination, const Code& code) {
    StagedOutput staged(destination, options_.force);
    if (plan_.is_folder) create_folder(staged.path(), permissions_of(plan_.source));
    for (const fs::path& name : plan_.folders) {
      create_folder(staged.path() / name, permissions_of(plan_.source / name));
    }
    for (const File& file : plan_.files) {
      OutputFile out(plan_.is_folder ? staged.path() / file.name : staged.path(),
                     permissions_of(file.source));
      const ByteSink sink = [&](int64_t offset, auto bytes) { out.write(offset, bytes); };
      if (file.is_coded) {
        code(file, sink);
      } else {
        copy(file_bytes(file.source), sink);
      }
      out.finish();
    }
    advance(0);  // The last chance to stop.
    staged.commit();
    return summary_;
  }

  void pack(const File& file, const ByteSink& sink) {
    const ByteSource source = file_bytes(file.source);
    ArchiveWriter writer(source);
    const std::shared_ptr<Base> base = open_base(file);
    if (!options_.base.empty() && !(base && writer.use_base(*base, base_name()))) {
      summary_.notes.push_back(
          fmt::format("{} shares no tensor's name and type with the base, so it is packed alone",
                      source.origin));
    }
    count(source.size, writer.write(workers_, sink));
  }

  void unpack(const File& file, const ByteSink& sink) { open_archive(file).unpack(workers_, sink); }

  ArchiveSummary verify() {
    std::optional<BaseRecord> unchecked;
    for (const File& file : plan_.files) {
      if (!file.is_coded) {
        ++summary_.other_files;
        continue;
      }
      const ArchiveReader reader = open_archive(file);
      reader.verify(workers_);
      if (reader.base_record() && !open_base(file)) unchecked = reader.base_record();
    }
    if (plan_.is_folder) require_listed_shards(plan_.source);
    if (unchecked) {
      summary_.notes.push_back(fmt::format("unpacking needs the base {}, which was not checked",
                                           quote(unchecked->name)));
    }
    return summary_;
  }

 private:
  /// Finds a bad file before any work is spent on the others. Returns the unpacked bytes.
  [[nodiscard]] int64_t check_headers(Direction direction) const {
    int64_t bytes = 0;
    for (const File& file : plan_.files) {
      if (!file.is_coded) continue;
      const ByteSource source = file_bytes(file.source);
      bytes += direction == Direction::kPack ? ArchiveWriter(source).unpacked_bytes()
                                             : ArchiveReader(source).unpacked_bytes();
    }
    return bytes;
  }

  /// Null if there is none. Shards follow one another, so one base is open at a time.
  std::shared_ptr<Base> open_base(const File& file) {
    const fs::path path = options_.base.empty() ? "" : base_of(file, options_.base);
    if (path.empty()) return nullptr;
    if (!base_ || base_->origin() != path) base_ = std::make_shared<Base>(path);
    return base_;
  }

  [[nodiscard]] std::string base_name() const {
    if (!options_.base_name.empty()) return options_.base_name;
    const fs::path path = fs::absolute(options_.base).lexically_normal();
    return path.has_filename() ? path.filename() : path.parent_path().filename();
  }

  ArchiveReader open_archive(const File& file) {
    const ByteSource source = file_bytes(file.source);
    const bool has_base = read_archive_index(source).base.has_value();
    ArchiveReader reader(source, has_base ? open_base(file) : nullptr);
    count(reader.unpacked_bytes(), source.size);
    return reader;
  }

  void copy(const ByteSource& source, const ByteSink& sink) {
    constexpr int64_t kSize = archive::kChunkBytes;
    workers_.run(count_cuts(source.size), [&](int64_t index, Workspace& space) {
      const int64_t offset = index * kSize;
      sink(offset, source.view(offset, space.input.first(std::min(kSize, source.size - offset))));
      return 0;
    });
    ++summary_.other_files;
  }

  void count(int64_t unpacked, int64_t packed) {
    ++summary_.archives;
    summary_.unpacked_bytes += unpacked;
    summary_.packed_bytes += packed;
  }

  void advance(int64_t bytes) {
    done_ += bytes;
    if (options_.on_progress) options_.on_progress(done_, total_);
  }

  ArchivePlan plan_;
  const ArchiveOptions& options_;
  int64_t total_;
  int64_t done_ = 0;
  ChunkWorkers workers_;
  std::shared_ptr<Base> base_;
  ArchiveSummary summary_;
};

ArchiveSummary convert(const fs::path& source, const fs::path& destination, Direction direction,
                       const ArchiveOptions& options) {
  ArchivePlan plan = plan_archives(source, direction);
  check_destination(plan, destination, options);
  ArchiveJob run(std::move(plan), direction, options);
  return run.write(destination, [&](const File& file, const ByteSink& sink) {
    direction == Direction::kPack ? run.pack(file, sink) : run.unpack(file, sink);
  });
}

}  // namespace

ArchiveSummary pack(const fs::path& source, const fs::path& destination,
                    const ArchiveOptions& options) {
  return convert(source, destination, Direction::kPack, options);
}

ArchiveSummary unpack(const fs::path& source, const fs::path& destination,
                      const ArchiveOptions& options) {
  return convert(source, destination, Direction::kUnpack, options);
}

bool is_archive(const fs::path& file) { return is_archive(file_bytes(file)); }

ArchiveSummary verify(const fs::path& path, const ArchiveOptions& options) {
  return ArchiveJob(plan_archives(path, Direction::kUnpack), Direction::kUnpack, options).verify();
}

}  // namespace tare
