#include "graph/tuning.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "core/machine.h"
#include "formats/archive/checksum.h"
#include "io/config.h"
#include "io/file.h"

namespace tare {
namespace {

/// Rises whenever a kernel changes enough to outdate what was measured.
constexpr int kKernelsVersion = 1;
constexpr int64_t kMaxFileBytes = 1 << 20;

std::string fingerprint_of(const Backend& backend) {
  const std::string identity =
      fmt::format("{}\n{}\n{}", kKernelsVersion, backend.description(),
                  backend.device() == Device::kCpu ? processor_name() : std::string());
  return fmt::format("{:016x}",
                     archive::checksum(archive::bytes_in(std::as_bytes(std::span(identity)))));
}

std::string key_of(const PackedMatrix::Info& matrix, int rows) {
  return fmt::format("{} {} {}x{} by {}", matrix.format, name_of(matrix.dtype), matrix.rows,
                     matrix.columns, Tuning::bucket_of(rows));
}

}  // namespace

int Tuning::bucket_of(int rows) {
  return static_cast<int>(std::bit_ceil<unsigned>(std::min(rows, kLargestBucket)));
}

std::filesystem::path Tuning::file_for(const Backend& backend) {
  const std::filesystem::path cache = cache_folder();
  return cache.empty() ? cache : cache / "tuning" / (fingerprint_of(backend) + ".json");
}

Tuning Tuning::load(const Backend& backend) {
  try {
    const Config file = Config::read(file_for(backend), kMaxFileBytes);
    if (file.text("device") != fingerprint_of(backend)) return {};
    Tuning tuning;
    const Config choices = file.child("choices");
    for (const std::string& key : choices.keys()) tuning.choices_[key] = choices.text(key);
    return tuning;
  } catch (const Error&) {
    return {};
  }
}

int Tuning::variant_for(const PackedMatrix& matrix, int rows) const {
  if (choices_.empty()) return -1;
  const auto choice = choices_.find(key_of(matrix.info(), rows));
  if (choice == choices_.end()) return -1;
  const auto names = matrix.variants();
  const auto name = std::ranges::find(names, choice->second);
  return name == names.end() ? -1 : static_cast<int>(name - names.begin());
}

void Tuning::choose(const PackedMatrix::Info& matrix, int rows, std::string_view variant) {
  if (variant.empty()) {
    choices_.erase(key_of(matrix, rows));
  } else {
    choices_[key_of(matrix, rows)] = variant;
  }
}

void Tuning::save(const Backend& backend) const {
  std::string lines;
  for (const auto& [key, variant] : choices_) {
    lines += fmt::format("{}\n  {:?}: {:?}", lines.empty() ? "" : ",", key, variant);
  }
  const std::string text = fmt::format("{{\"device\": \"{}\", \"choices\": {{{}\n}}}}\n",
                                       fingerprint_of(backend), lines);
  write_cached(file_for(backend), std::as_bytes(std::span(text)));
}

}  // namespace tare
