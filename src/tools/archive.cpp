#include "tare/archive.h"

#include "io/archive_reader.h"
#include "io/archive_writer.h"
#include "tools/planned_output.h"

namespace tare {
namespace {

namespace fs = std::filesystem;
using File = ArchivePlan::File;

/// One call of pack, unpack or verify.
class ArchiveJob {
 public:
  enum class Source : uint8_t { kPlain, kPacked };

  ArchiveJob(const fs::path& source, Source kind, const ArchiveOptions& options)
      : plan_(kind == Source::kPlain ? plan_packing(source) : plan_unpacking(source)),
        options_(options),
        total_(check_headers(kind)),
        workers_(options.threads, total_, [this](int64_t bytes) { advance(bytes); }),
        summary_{.notes = plan_.notes} {}

  ArchiveSummary pack(const fs::path& destination) {
    return write(destination, [&](const File& file, const ByteSink& sink) {
      const ByteSource source = file_bytes(file.source);
      ArchiveWriter writer(source);
      if (plan_.is_folder && !file.name.has_parent_path()) writer.mark_beside_manifest();
      const bool wants_base = !options_.base.empty() && !writer.is_opaque();
      const std::shared_ptr<Base> base = wants_base ? open_base(file) : nullptr;
      if (wants_base && !(base && writer.use_base(*base, base_name()))) {
        note("{} shares no tensor's name and type with the base, so it is packed alone",
             source.origin);
      }
      count_archive(source.size, writer.write(workers_, sink));
    });
  }

  ArchiveSummary unpack(const fs::path& destination) {
    for (const fs::path& extra : plan_.extras) {
      note("{} was added after packing, and is taken unchecked", extra.string());
    }
    return write(destination, [&](const File& file, const ByteSink& sink) {
      open_archive(file).unpack(workers_, sink);
    });
  }

  ArchiveSummary verify() {
    if (!plan_.extras.empty()) {
      fail("{} was added after packing: {} does not list it", plan_.extras[0].string(),
           kManifestFile);
    }
    for (const File& file : plan_.files) {
      if (file.is_coded) {
        const ArchiveReader reader = open_archive(file);
        if (plan_.is_folder && !file.listed && reader.expects_manifest()) {
          require_manifest_beside(file.source);
        }
        reader.verify(workers_);
        reader.require_base();
      } else if (file.listed) {
        count_copy(read_copy(file, workers_, {}).size);
      } else {
        count_copy(file_bytes(file.source).size);
        ++summary_.unchecked_files;
      }
    }
    if (plan_.is_folder) require_listed_shards(plan_.source);
    return summary_;
  }

 private:
  /// Calls code(file, sink) for each file that is not simply copied.
  template <class Code>
  ArchiveSummary write(const fs::path& destination, const Code& code) {
    PlannedOutput output(plan_, destination, options_.base, options_.force);
    for (const File& file : plan_.files) {
      if (!file.is_coded) {
        count_copy(output.copy(file, workers_));
        continue;
      }
      OutputFile out(output.path_of(file), permissions_of(file.source));
      code(file, [&](int64_t offset, auto bytes) { out.write(offset, bytes); });
      out.finish();
    }
    advance(0);  // The last chance to stop.
    summary_.packed_bytes += output.commit();
    return summary_;
  }

  /// Finds a bad file before any work is spent on the others. Returns the unpacked bytes.
  [[nodiscard]] int64_t check_headers(Source kind) const {
    int64_t bytes = 0;
    for (const File& file : plan_.files) {
      const ByteSource source = file_bytes(file.source);
      if (file.is_coded && kind == Source::kPlain) ArchiveWriter::check(source);
      const bool is_packed = file.is_coded && kind == Source::kPacked;
      bytes += is_packed ? ArchiveReader(source).unpacked_bytes() : source.size;
    }
    return bytes;
  }

  static void require_manifest_beside(const fs::path& archive) {
    const fs::path manifest = archive.parent_path() / kManifestFile;
    if (is_present(manifest)) return;
    fail("{} is missing, so the folder's other files cannot be checked", manifest.string());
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
    count_archive(reader.unpacked_bytes(), source.size);
    return reader;
  }

  void count_archive(int64_t unpacked, int64_t packed) {
    ++summary_.archives;
    summary_.unpacked_bytes += unpacked;
    summary_.packed_bytes += packed;
  }

  void count_copy(int64_t bytes) {
    ++summary_.other_files;
    summary_.unpacked_bytes += bytes;
    summary_.packed_bytes += bytes;
  }

  template <class... Args>
  void note(fmt::format_string<Args...> text, Args&&... args) {
    summary_.notes.push_back(fmt::format(text, std::forward<Args>(args)...));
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

}  // namespace

ArchiveSummary pack(const fs::path& source, const fs::path& destination,
                    const ArchiveOptions& options) {
  return ArchiveJob(source, ArchiveJob::Source::kPlain, options).pack(destination);
}

ArchiveSummary unpack(const fs::path& source, const fs::path& destination,
                      const ArchiveOptions& options) {
  return ArchiveJob(source, ArchiveJob::Source::kPacked, options).unpack(destination);
}

bool is_archive(const fs::path& file) { return is_archive(file_bytes(file)); }

ArchiveSummary verify(const fs::path& path, const ArchiveOptions& options) {
  return ArchiveJob(path, ArchiveJob::Source::kPacked, options).verify();
}

}  // namespace tare
