// Takes the tensors of one quantised module out of a checkpoint, and checks them.
#pragma once

#include <string>
#include <vector>

#include "io/checkpoint.h"

namespace tare {

/// What follows the last dot.
inline std::string_view part_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

/// Elements from number `first` on.
template <class T>
std::vector<T> read_part(const TensorSource& tensor, int64_t first, int64_t count) {
  std::vector<T> part(count);
  tensor.read(first * int64_t{sizeof(T)}, std::as_writable_bytes(std::span(part)));
  return part;
}

template <class T>
std::vector<T> read_all(const TensorSource& tensor) {
  return read_part<T>(tensor, 0, tensor.bytes() / int64_t{sizeof(T)});
}

/// Its errors speak of "it", and leave the module's name to the caller.
class ModuleParts {
 public:
  using Types = std::initializer_list<DType>;

  /// `prefix` ends in a dot.
  ModuleParts(TensorMap& tensors, std::string prefix)
      : tensors_(tensors), prefix_(std::move(prefix)) {}

  [[nodiscard]] bool has(const std::string& part) const {
    return tensors_.contains(prefix_ + part);
  }

  TensorSource take(const std::string& part, Types types);
  TensorSource take_matrix(const std::string& part, Types types);
  /// The values of an F32 tensor, which must have so many in any shape.
  std::vector<float> take_floats(const std::string& part, int64_t count);

  /// Throws if more than a bias is left: an adapter or a second scale would change the product.
  void finish() const;

  /// Of all that has been taken.
  [[nodiscard]] int64_t stored_bytes() const { return stored_bytes_; }

 private:
  TensorMap& tensors_;
  std::string prefix_;
  int64_t stored_bytes_ = 0;
};

void require_shape(const TensorSource& part, const std::vector<int64_t>& shape);
/// In any shape.
void require_elements(const TensorSource& part, int64_t count);

}  // namespace tare
