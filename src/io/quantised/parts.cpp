#include "io/quantised/parts.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "core/files/untrusted_text.h"

namespace tare {

TensorSource ModuleParts::take(const std::string& part, Types types) {
  auto entry = tensors_.extract(prefix_ + part);
  if (!entry) fail("its {} is missing", part);
  if (std::ranges::count(types, entry.mapped().dtype) == 0) {
    std::vector<std::string_view> names;
    for (const DType type : types) names.push_back(name_of(type));
    fail("its {} is {}; expected {}", part, name_of(entry.mapped().dtype),
         fmt::join(names, " or "));
  }
  stored_bytes_ += entry.mapped().bytes();
  return std::move(entry.mapped());
}

TensorSource ModuleParts::take_matrix(const std::string& part, Types types) {
  TensorSource tensor = take(part, types);
  if (tensor.shape.size() != 2 || std::ranges::min(tensor.shape) < 1 ||
      std::ranges::max(tensor.shape) > kMaxMatrixSide) {
    fail("its {} has the shape {}; expected a matrix with sides from 1 to {}", part, tensor.shape,
         kMaxMatrixSide);
  }
  return tensor;
}

std::vector<float> ModuleParts::take_floats(const std::string& part, int64_t count) {
  const TensorSource tensor = take(part, {DType::kF32});
  require_elements(tensor, count);
  return read_all<float>(tensor);
}

void ModuleParts::finish() const {
  for (auto left = tensors_.lower_bound(prefix_);
       left != tensors_.end() && left->first.starts_with(prefix_); ++left) {
    if (left->first != prefix_ + "bias") fail("Tare has no use for {}", quote(left->first));
  }
}

void require_shape(const TensorSource& part, const std::vector<int64_t>& shape) {
  if (part.shape == shape) return;
  fail("its {} has the shape {}; expected {}", part_of(part.name), part.shape, shape);
}

void require_elements(const TensorSource& part, int64_t count) {
  if (part.elements() == count) return;
  fail("its {} has {} elements; expected {}", part_of(part.name), part.elements(), count);
}

}  // namespace tare
