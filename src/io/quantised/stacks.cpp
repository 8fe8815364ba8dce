#include "io/quantised/stacks.h"

#include <utility>

#include "core/error.h"

namespace tare {
namespace {

constexpr int64_t kMaxStacked = 1 << 12;

void rename_tensor(TensorMap& tensors, const std::string& from, const std::string& to) {
  auto entry = tensors.extract(from);
  if (!entry) return;
  entry.key() = entry.mapped().name = to;
  tensors.insert(std::move(entry));
}

/// A tensor of that shape, which begins at index `first` of the first dimension.
TensorSource slice_of(const TensorSource& tensor, int64_t first, std::vector<int64_t> shape) {
  const int64_t skipped = tensor.bytes() / tensor.shape[0] * first;
  return {tensor.name, tensor.dtype, std::move(shape),
          [read = tensor.read, skipped](int64_t offset, std::span<std::byte> into) {
            read(skipped + offset, into);
          }};
}

/// What lacks the dimension of the experts is common to them all.
TensorSource slice_for_expert(const TensorSource& tensor, int64_t expert, int64_t experts) {
  const std::vector<int64_t>& shape = tensor.shape;
  if (shape.size() == 1 && tensor.name.ends_with("g_idx")) return tensor;
  if (shape.size() == 1 && tensor.name.ends_with("weight_shape")) {
    return shape[0] == 3 ? slice_of(tensor, 1, {2}) : tensor;
  }
  if (shape.empty() || shape[0] != experts) return tensor;
  return slice_of(tensor, expert, {shape.begin() + 1, shape.end()});
}

}  // namespace

void name_stacks_as_modules(TensorMap& tensors) {
  constexpr std::string_view kEnd = "_proj";
  std::vector<std::pair<std::string, std::string>> parts;  // Each with its module.
  for (const auto& [name, tensor] : tensors) {
    const size_t end = name.find("_proj_", name.rfind('.') + 1);
    if (end == std::string::npos || name.find(".experts.") == std::string::npos) continue;
    if (name.ends_with("_proj_bias")) continue;
    parts.emplace_back(name.substr(end + kEnd.size() + 1), name.substr(0, end + kEnd.size()));
  }
  for (const auto& [part, module] : parts) {
    const bool is_whole = part.starts_with("weight") || part.ends_with("_scale");
    rename_tensor(tensors, fmt::format("{}_{}", module, part),
                  fmt::format("{}.{}{}", module, is_whole ? "" : "weight_", part));
    rename_tensor(tensors, module, module + ".weight");
  }
}

std::vector<TensorMap> take_stacked_module(TensorMap& tensors, const std::string& prefix) {
  std::vector<TensorMap> experts;
  for (const char* matrices : {"weight", "weight_packed", "qweight", "weight_scales"}) {
    const auto found = tensors.find(prefix + matrices);
    if (found == tensors.end() || found->second.shape.size() != 3) continue;
    const int64_t count = found->second.shape[0];
    if (count < 1 || count > kMaxStacked) {
      fail("it is a stack of {} matrices; expected 1 to {}", count, kMaxStacked);
    }
    experts.resize(count);
  }
  auto entry = tensors.lower_bound(prefix);
  while (!experts.empty() && entry != tensors.end() && entry->first.starts_with(prefix)) {
    if (entry->first == prefix + "bias") fail("a stack of experts cannot have a bias");
    for (int64_t i = 0; i < std::ssize(experts); ++i) {
      experts[i][entry->first] = slice_for_expert(entry->second, i, std::ssize(experts));
    }
    entry = tensors.erase(entry);
  }
  return experts;
}

}  // namespace tare
