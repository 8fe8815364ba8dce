// What `probe` last measured of a device, for the cost models.
#pragma once

#include <optional>

#include "device/device.h"

namespace tare::dev {

struct Figures {
  double read_bytes_per_second = 0;
  double flops = 0;  ///< Zero if it could not be measured.
};

/// Nothing if this model of device was never probed with these threads.
std::optional<Figures> saved_figures(const Device& device);
void save_figures(const Device& device, const Figures& figures);
/// The probe's figure if there is one, and otherwise a measurement.
double known_read_bandwidth(Device& device);

/// The bytes of the second-level cache, which a CPU's core has to itself.
int64_t core_cache_bytes();

}  // namespace tare::dev
