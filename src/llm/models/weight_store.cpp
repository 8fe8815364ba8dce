#include "llm/models/weight_store.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/error.h"
#include "core/files/untrusted_text.h"
#include "core/numeric.h"
#include "io/pieces.h"

namespace tare {

bool are_equal(const TensorSource& a, const TensorSource& b) {
  if (a.dtype != b.dtype || a.encoding != b.encoding) return false;
  for (Pieces left(a), right(b); left.advance() && right.advance();) {
    if (std::memcmp(left.bytes().data(), right.bytes().data(), left.bytes().size()) != 0) {
      return false;
    }
  }
  return true;
}

std::string_view unwrapped(std::string_view name) {
  for (const std::string_view wrapper :
       {"model.", "language_model.", "text_model.", "transformer.", "bert.", "roberta."}) {
    if (name.starts_with(wrapper)) return unwrapped(name.substr(wrapper.size()));
  }
  return name;
}

CheckpointWeights::CheckpointWeights(Checkpoint checkpoint, std::string origin, bool with_head)
    : checkpoint_(std::move(checkpoint)), origin_(std::move(origin)), with_head_(with_head) {
  // The outermost of each name. A text model has "model.", or nothing if it was saved without its
  // head, and multimodal ones have been saved with the two wrappers in several orders.
  const auto find_prefix = [&](std::initializer_list<std::string_view> names) {
    std::optional<std::string> found;
    for (const auto& [stored, tensor] : checkpoint_.tensors) {
      const size_t length = stored.size() - unwrapped(stored).size();
      if (std::ranges::count(names, std::string_view(stored).substr(length)) == 0) continue;
      if (!found || length < found->size()) found = stored.substr(0, length);
    }
    return found;
  };
  prefix_ = find_prefix(
                {kEmbeddingName, "norm.weight", "wte.weight", "embeddings.word_embeddings.weight"})
                .value_or("model.");
  head_name_ = find_prefix({kHeadName}).value_or("") + kHeadName;
}

TensorSource CheckpointWeights::get(const WeightRequest& request) {
  return take(prefix_ + request.name, request.shape);
}

std::vector<TensorSource> CheckpointWeights::get_stack(const WeightRequest& request) {
  if (!has(prefix_ + part_name(request.name, 0))) return WeightStore::get_stack(request);
  const std::vector<int64_t>& shape = request.shape;
  std::vector<TensorSource> parts;
  parts.reserve(shape[0]);
  for (int64_t i = 0; i < shape[0]; ++i) {
    parts.push_back(get({part_name(request.name, i), {shape[1], shape[2]}}));
  }
  return parts;
}

void CheckpointWeights::ignore(const std::string& beginning) {
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    if (name.starts_with(prefix_ + beginning)) taken_.insert(name);
  }
}

TensorSource CheckpointWeights::embedding(const std::vector<int64_t>& shape, bool tied) {
  const std::string name = prefix_ + kEmbeddingName;
  TensorSource table = take(tied && !has(name) && has(head_name_) ? head_name_ : name, shape);
  if (!table.encoding.scaling.order.empty()) {
    fail("{}: {} is in activation order, which an embedding cannot be", origin_, table.name);
  }
  return table;
}

TensorSource CheckpointWeights::head(const std::vector<int64_t>& shape, bool tied) {
  if (!tied) return take(head_name_, shape);
  TensorSource table = embedding(shape, tied);
  if (!has(head_name_) || table.name == head_name_) return table;
  TensorSource stored = take(head_name_, shape);
  table.updates = stored.updates;
  return are_equal(table, stored) ? table : stored;
}

std::vector<std::string> CheckpointWeights::notes() const {
  std::vector<std::string> unused;
  for (const auto& [name, tensor] : checkpoint_.tensors) {
    // Older checkpoints store the rotary frequencies, which follow from the configuration.
    if (name.starts_with(prefix_) && !taken_.contains(name) && !name.ends_with(".inv_freq") &&
        (with_head_ || name != head_name_)) {
      unused.push_back(name);
    }
  }
  std::vector<std::string> notes = checkpoint_.notes;
  if (!unused.empty()) {
    notes.push_back(fmt::format("{}: {} has no use for {} of the weights, such as {}", origin_,
                                checkpoint_.settings, unused.size(), quote(unused.front())));
  }
  return notes;
}

TensorSource CheckpointWeights::take(const std::string& name, const std::vector<int64_t>& shape) {
  if (!has(name)) {
    const std::string module = name.substr(0, name.rfind('.'));
    const bool is_packed = has(module + ".qweight") || has(module + ".weight_packed");
    fail("{} lacks the weight {}{}", origin_, name,
         is_packed ? ": it is quantised, but config.json's quantization_config does not say how"
                   : "");
  }
  const TensorSource& tensor = checkpoint_.tensors.at(name);
  if (!is_computable(tensor.dtype)) {
    fail(
        "{}: {} is {}, but weights must be BF16, F16 or F32, or have scales and a "
        "quantization_config",
        origin_, name, name_of(tensor.dtype));
  }
  if (tensor.shape != shape) {
    fail("{}: {} has the shape {}, but {} implies {}", origin_, name, tensor.shape,
         checkpoint_.settings, shape);
  }
  taken_.insert(name);
  for (const LowRankUpdate& update : tensor.updates) updates_taken_.insert(update.down->name);
  return tensor;
}

}  // namespace tare
