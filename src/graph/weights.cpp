#include "graph/weights.h"

#include <algorithm>

#include "core/error.h"
#include "graph/experts.h"
#include "graph/placement/placement.h"

namespace tare {

std::span<const float> vector_in(const Node& node) {
  if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) return matmul->bias;
  if (const auto* groups = std::get_if<op::Groups>(&node.op)) return groups->norm_weights;
  if (const auto* rotations = std::get_if<op::Rotations>(&node.op)) return rotations->frequencies;
  if (const auto* delta = std::get_if<op::Delta>(&node.op)) return delta->parameters;
  if (const auto* constant = std::get_if<op::Constant>(&node.op)) return constant->row;
  if (const auto* route = std::get_if<op::Route>(&node.op)) return route->expert_scales;
  return {};
}

LoadedWeights::LoadedWeights(Backend& backend, const std::vector<Node>& nodes,
                             const LoadOptions& options)
    : backend_(backend), weights_(options.weights) {
  std::vector<Entry*> resident;
  int64_t needed = 0;
  int64_t total = 0;
  DType dtype = DType::kF32;
  for (const Node& node : nodes) {
    const TensorSource* source = matrix_of(node);
    Entry* entry = entry_of_.emplace_back(source != nullptr ? &entries_[source->name] : nullptr);
    if (entry == nullptr || entry->source != nullptr) continue;
    *entry = {source, backend.estimate_bytes(*source, weights_),
              std::get_if<op::ExpertMatmul>(&node.op)};
    dtype = source->dtype;
    bytes_ += entry->bytes;
    dense_bytes_ += source->elements() * bytes_of(dtype);
    if (options.resident_bytes && needed + entry->bytes > *options.resident_bytes) continue;
    resident.push_back(entry);
    needed += entry->bytes;
    total += source->bytes();
  }
  const Placement* placement = options.placement;
  const bool is_split = placement != nullptr && !placement->splits.empty();
  is_resident_ = resident.size() == entries_.size() && !is_split;
  if (is_split) {
    for (const auto& [name, split] : placement->splits) entries_.at(name).split = split;
    if (placement->staging.bytes() > 0) backend.offload()->reserve(placement->staging);
  } else if (const int64_t available = backend.available_bytes(); needed > available) {
    fail("the weights need {}, but only {} of {} memory is available", describe_bytes(needed),
         describe_bytes(available), backend.device() == Device::kCpu ? "host" : "GPU");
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

  load_vectors(nodes);
  bytes_ += vectors_.bytes();
  // Vectors are held as F32, whatever their sources were. Those are taken to be like the matrices.
  dense_bytes_ += vectors_.bytes() / 4 * bytes_of(dtype);
}

int64_t LoadedWeights::idle_bytes() const {
  int64_t idle = 0;
  for (const auto& [name, entry] : entries_) {
    if (entry.experts != nullptr) idle += entry.bytes - bytes_read(*entry.experts, entry.bytes, 1);
  }
  return idle;
}

std::shared_ptr<const PackedMatrix> LoadedWeights::matrix(int node) {
  Entry& entry = *entry_of_[node];
  return entry.resident ? entry.resident : pack(entry);
}

std::shared_ptr<const PackedMatrix> LoadedWeights::pack(Entry& entry) {
  const TensorSource source = for_products(*entry.source);
  std::shared_ptr<const PackedMatrix> matrix =
      entry.split ? backend_.offload()->pack(source, weights_, *entry.split)
                  : backend_.pack(source, weights_);
  bytes_ += matrix->info().bytes - entry.bytes;
  entry.bytes = matrix->info().bytes;
  return matrix;
}

void LoadedWeights::load_vectors(const std::vector<Node>& nodes) {
  std::vector<float> all;
  std::vector<size_t> starts;
  for (const Node& node : nodes) {
    starts.push_back(all.size());
    std::ranges::copy(vector_in(node), std::back_inserter(all));
    all.resize(round_up(all.size(), 4));
  }
  vectors_ = backend_.allocate(4 * std::ssize(all));
  backend_.upload(vectors_.as(), std::as_bytes(std::span(all)));
  for (size_t i = 0; i < nodes.size(); ++i) {
    vector_of_.push_back(vector_in(nodes[i]).empty() ? nullptr : vectors_.as<float>() + starts[i]);
  }
}

}  // namespace tare
