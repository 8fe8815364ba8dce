#include "device/figures.h"

#include <fstream>
#include <sstream>

#include "core/error.h"
#include "core/files/cache.h"

namespace tare::dev {

std::optional<Figures> saved_figures(const Device& device) {
  std::istringstream text(CacheEntry("probe", device.model()).read().value_or(""));
  Figures figures;
  if (!(text >> figures.read_bytes_per_second >> figures.flops)) return std::nullopt;
  return figures;
}

void save_figures(const Device& device, const Figures& figures) {
  CacheEntry("probe", device.model())
      .write_if_possible(fmt::format("{} {}", figures.read_bytes_per_second, figures.flops));
}

double known_read_bandwidth(Device& device) {
  const std::optional<Figures> figures = saved_figures(device);
  return figures ? figures->read_bytes_per_second : device.read_bandwidth();
}

int64_t core_cache_bytes() {
  constexpr int64_t kUsualBytes = 1 << 20;
  int64_t kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kibibytes;
  return kibibytes > 0 ? kibibytes * 1024 : kUsualBytes;
}

}  // namespace tare::dev
