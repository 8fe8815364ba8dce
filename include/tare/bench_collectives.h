// Times collectives beside the engine's own, and measures what their codecs lose.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tare/collectives.h"

namespace tare::comm {

struct CollectivesBenchOptions {
  Device device = Device::kAuto;
  /// As name_of spells them. In "send", each even rank sends to the next.
  std::vector<std::string> operations = {"all_reduce"};
  std::vector<std::string> codecs = {"auto", "lossless", "fp8", "int8", "int4", "topk"};
  /// Of the larger tensor, in bytes. They are rounded up to what the ranks divide.
  std::vector<std::int64_t> sizes = {1 << 10, 1 << 15, 1 << 20, 1 << 24};
  DType dtype = DType::kBF16;
  Recipe recipe = Recipe::kAuto;
  int repeats = 5;
};

struct CollectiveTiming {
  Operation operation = Operation::kAllReduce;
  std::int64_t bytes = 0;
  std::string codec;
  std::string used_codec;  ///< What "auto" came to.
  Recipe recipe = Recipe::kAuto;
  /// The slowest rank's, as medians of runs that take turns. An engine may lack the operation.
  double seconds = 0;
  std::optional<double> plain_seconds;
  std::int64_t bytes_sent = 0;  ///< By the rank that sends most.
  /// Over all ranks, against the uncompressed result with sums in F32, from a run of its own.
  double max_error = 0;
  double mean_square_error = 0;
  std::optional<double> psnr;  ///< In decibels, if there is any error.
};

/// All ranks call it, and get the same. The values are made up, and nearly normal.
TARE_API std::vector<CollectiveTiming> bench_collectives(
    const std::shared_ptr<Transport>& transport, const CollectivesBenchOptions& options);

}  // namespace tare::comm
