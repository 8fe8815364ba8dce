#include "compiler/weights.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace tare {

LoadedWeights::LoadedWeights(dev::Device& device, const PlanNodes& nodes,
                             const LoadOptions& options)
    : device_(device), weights_(options.weights) {
  std::vector<Entry*> resident;
  int64_t needed = 0;
  int64_t total = 0;
  DType dtype = DType::kF32;
  for (const PlanNode& node : nodes) {
    const TensorSource* source = node.matrix ? &*node.matrix : nullptr;
    Entry* entry = entry_of_.emplace_back(source != nullptr ? &entries_[source->name] : nullptr);
    if (entry == nullptr) continue;
    entry->share_read = std::max(entry->share_read, node.kernel.share_read(node, 1));
    if (entry->source != nullptr) continue;
    entry->source = source;
    entry->bytes = estimate_bytes(device, *source, weights_);
    dtype = source->dtype;
    bytes_ += entry->bytes;
    dense_bytes_ += source->elements() * bytes_of(dtype);
    if (options.resident_bytes && needed + entry->bytes > *options.resident_bytes) continue;
    resident.push_back(entry);
    needed += entry->bytes;
    total += source->bytes();
  }
  const Splits* placement = options.placement;
  const bool is_split = placement != nullptr && !placement->splits.empty();
  is_resident_ = resident.size() == entries_.size() && !is_split;
  if (is_split) {
    offload_ = placement->offload;
    for (const auto& [name, split] : placement->splits) entries_.at(name).split = split;
    if (placement->staging.bytes() > 0) offload_->reserve(placement->staging);
  } else if (const int64_t available = device.available_bytes(); needed > available) {
    fail("the weights need {}, but only {} of {} memory is available", describe_bytes(needed),
         describe_bytes(available), device.is_gpu() ? "GPU" : "host");
  }

  // Packing takes room in proportion to the matrix, so the largest go while there is most of it.
  std::ranges::stable_sort(resident, std::greater(),
                           [](const Entry* entry) { return entry->source->bytes(); });
  int64_t done = 0;
  if (options.on_progress) options.on_progress(done, total);
  for (Entry* entry : resident) {
    entry->resident = pack(*entry);
    done += entry->source->bytes();
    if (options.on_progress) options.on_progress(done, total);
  }

  for (const PlanNode& node : nodes) {
    auto& updates = updates_of_.emplace_back();
    if (!node.matrix || node.matrix->updates.empty()) continue;
    updates = std::make_unique<PackedUpdates>(device, node.matrix->updates);
    update_bytes_ += updates->bytes();
  }
  load_vectors(nodes);
  bytes_ += vectors_.bytes();
  // Vectors are held as F32, whatever their sources were. Those are taken to be like the matrices.
  dense_bytes_ += vectors_.bytes() / 4 * bytes_of(dtype);
}

int64_t LoadedWeights::idle_bytes() const {
  int64_t idle = 0;
  for (const auto& [name, entry] : entries_) {
    idle += std::llround(static_cast<double>(entry.bytes) * (1 - entry.share_read));
  }
  return idle;
}

std::shared_ptr<const PackedMatrix> LoadedWeights::matrix(int node) {
  Entry& entry = *entry_of_[node];
  return entry.resident ? entry.resident : pack(entry);
}

std::shared_ptr<const PackedMatrix> LoadedWeights::pack(Entry& entry) {
  const TensorSource source = for_products(*entry.source);
  std::shared_ptr<const PackedMatrix> matrix = entry.split
                                                   ? offload_->pack(source, weights_, *entry.split)
                                                   : kernels::pack(device_, source, weights_);
  bytes_ += matrix->info().bytes - entry.bytes;
  entry.bytes = matrix->info().bytes;
  return matrix;
}

void LoadedWeights::load_vectors(const PlanNodes& nodes) {
  std::vector<float> all;
  std::vector<size_t> starts;
  for (const PlanNode& node : nodes) {
    starts.push_back(all.size());
    std::ranges::copy(node.vector, std::back_inserter(all));
    all.resize(round_up(all.size(), 4));
  }
  vectors_ = device_.allocate(4 * std::ssize(all));
  device_.upload(vectors_.as(), std::as_bytes(std::span(all)));
  for (size_t i = 0; i < nodes.size(); ++i) {
    vector_of_.push_back(nodes[i].vector.empty() ? nullptr : vectors_.as<float>() + starts[i]);
  }
}

}  // namespace tare
