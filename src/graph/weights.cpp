#include "graph/weights.h"

#include <algorithm>

#include "core/error.h"

namespace tare {
namespace {

std::span<const float> vector_in(const Node& node) {
  if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) return matmul->bias;
  if (const auto* groups = std::get_if<op::Groups>(&node.op)) return groups->norm_weights;
  if (const auto* rotations = std::get_if<op::Rotations>(&node.op)) return rotations->frequencies;
  if (const auto* constant = std::get_if<op::Constant>(&node.op)) return constant->row;
  return {};
}

}  // namespace

LoadedWeights::LoadedWeights(Backend& backend, const std::vector<Node>& nodes, Weights weights,
                             const Progress& on_progress) {
  std::vector<const TensorSource*> sources;
  int64_t needed = 0;
  for (const Node& node : nodes) {
    const TensorSource* source = matrix_of(node);
    if (source == nullptr || !matrices_.try_emplace(source->name).second) continue;
    sources.push_back(source);
    source_bytes_ += source->bytes();
    needed += backend.estimate_bytes(*source, weights);
  }
  if (const int64_t available = backend.available_bytes(); needed > available) {
    fail("the weights need {}, but only {} of {} memory is available", describe_bytes(needed),
         describe_bytes(available), backend.device() == Device::kCpu ? "host" : "GPU");
  }

  // Packing takes room in proportion to the matrix, so the largest go while there is most of it.
  std::ranges::stable_sort(sources, std::greater(), &TensorSource::bytes);
  int64_t done = 0;
  if (on_progress) on_progress(done, source_bytes_);
  for (const TensorSource* source : sources) {
    const auto& matrix = matrices_[source->name] = backend.pack(for_products(*source), weights);
    bytes_ += matrix->info().bytes;
    done += source->bytes();
    if (on_progress) on_progress(done, source_bytes_);
  }
  for (const Node& node : nodes) {
    const TensorSource* source = matrix_of(node);
    matrix_of_.push_back(source != nullptr ? matrices_[source->name].get() : nullptr);
  }

  load_vectors(backend, nodes);
  bytes_ += vectors_.bytes();
  // Vectors are held as F32, whatever their sources were. Those are taken to be like the matrices.
  if (!sources.empty()) source_bytes_ += vectors_.bytes() / 4 * bytes_of(sources[0]->dtype);
}

void LoadedWeights::load_vectors(Backend& backend, const std::vector<Node>& nodes) {
  std::vector<float> all;
  std::vector<size_t> starts;
  for (const Node& node : nodes) {
    starts.push_back(all.size());
    std::ranges::copy(vector_in(node), std::back_inserter(all));
    all.resize(round_up(all.size(), 4));
  }
  vectors_ = backend.allocate(4 * std::ssize(all));
  backend.upload(vectors_.as(), std::as_bytes(std::span(all)));
  for (size_t i = 0; i < nodes.size(); ++i) {
    vector_of_.push_back(vector_in(nodes[i]).empty() ? nullptr : vectors_.as<float>() + starts[i]);
  }
}

}  // namespace tare
