#include "graph/placement/speeds.h"

#include <fmt/format.h>

#include "core/machine.h"
#include "graph/tuning.h"
#include "io/config.h"
#include "io/file.h"
#include "kernels/offload.h"
#include "tare/error.h"

namespace tare {
namespace {

constexpr int64_t kMaxSpeedsBytes = 1 << 10;
constexpr Range<double> kBandwidths = {1, 1e16};

/// It is named for both devices, as their tuning files are.
std::filesystem::path file_for(const Backend& gpu, const Backend& host) {
  if (cache_folder().empty()) return {};
  return cache_folder() / "speeds" /
         fmt::format("{}-{}.json", Tuning::file_for(gpu).stem().string(),
                     Tuning::file_for(host).stem().string());
}

Speeds read_speeds(const std::filesystem::path& file) {
  const Config kept = Config::read(file, kMaxSpeedsBytes);
  return {kept.number("gpu", kBandwidths), kept.number("host", kBandwidths),
          kept.number("link", kBandwidths), kept.number("round_trip", {0, 10})};
}

/// Returns whether it could. Without a cache, each start measures for itself.
bool keep_speeds(const std::filesystem::path& file, const Speeds& speeds) {
  const std::string text = fmt::format(R"({{"gpu": {}, "host": {}, "link": {}, "round_trip": {}}})",
                                       speeds.gpu, speeds.host, speeds.link, speeds.round_trip);
  try {
    write_cached(file, std::as_bytes(std::span(text)));
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

Speeds speeds_of(Backend& backend) {
  Offload& offload = *backend.offload();
  const std::filesystem::path file = file_for(backend, offload.host());
  try {
    return read_speeds(file);
  } catch (const Error&) {
    const Speeds speeds = offload.measure();
    keep_speeds(file, speeds);
    return speeds;
  }
}

}  // namespace tare
