// How keys and values are coded when they leave an engine. See tare/prefix.h.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tare {

/// Each is smaller than the one before it, and no more faithful.
enum class KvProfile : std::uint8_t {
  kRaw,
  kLossless,
  kHigh,    ///< Lossy: about 5 bits a value.
  kMedium,  ///< About 4.
  kLow,     ///< About 2.6.
};

constexpr std::array<std::string_view, 5> kKvProfileNames = {"raw", "lossless", "high", "medium",
                                                             "low"};

constexpr std::string_view name_of(KvProfile profile) {
  return kKvProfileNames.at(static_cast<std::size_t>(profile));
}

constexpr bool is_lossy(KvProfile profile) { return profile > KvProfile::kLossless; }

/// Whether `profile` loses no more than `floor` does.
constexpr bool is_within(KvProfile profile, KvProfile floor) {
  return !is_lossy(profile) || profile <= floor;
}

}  // namespace tare
