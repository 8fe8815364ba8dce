// Which variant of the matmul is quickest on a device, for each kind of matrix and bucket of rows.
// All variants give the same bits, so no file can change a result.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "kernels/backend.h"

namespace tare {

class Tuning {
 public:
  static constexpr int kLargestBucket = 256;

  /// Rows share a bucket with those up to the next power of two, which names it.
  static int bucket_of(int rows);
  /// The file in the user's cache for this device. Empty if there is no such folder.
  static std::filesystem::path file_for(const Backend& backend);
  /// It has no choices if that file is missing or damaged, or is another device's or release's.
  static Tuning load(const Backend& backend);

  /// As MatmulCall::variant takes it.
  [[nodiscard]] int variant_for(const PackedMatrix& matrix, int rows) const;
  /// An empty name leaves the choice to the kernel.
  void choose(const PackedMatrix::Info& matrix, int rows, std::string_view variant);
  void save(const Backend& backend) const;

 private:
  std::map<std::string, std::string, std::less<>> choices_;
};

}  // namespace tare
