#include "engine/draft_graph.h"

#include <utility>
#include <vector>

#include "formats/encodings.h"
#include "formats/integer/quantise.h"
#include "graph/experts.h"

namespace tare {
namespace {

using enum Encoding::Kind;

/// The weights that an encoded matrix stands for.
TensorSource decoded(TensorSource matrix) {
  TensorSource plain{matrix.name, DType::kF32, matrix.shape, {}};
  plain.read = [matrix = std::move(matrix)](int64_t offset, std::span<std::byte> into) {
    std::vector<std::byte> codes(matrix.encoding.row_bytes);
    std::vector<float> weights(matrix.shape[1]);
    const auto bytes = std::as_bytes(std::span(weights));
    for (int64_t done = 0; done < std::ssize(into); done += std::ssize(bytes)) {
      matrix.read((offset + done) / std::ssize(bytes) * std::ssize(codes), codes);
      decode_row(matrix.encoding, codes, weights);
      std::ranges::copy(bytes, into.begin() + done);
    }
  };
  return plain;
}

void coarsen(TensorSource& matrix, Encoding::Kind kind) {
  const Encoding::Kind given = matrix.encoding.kind;
  const bool has_bytes = given == kInt8 || given == kScaledInt8 || given == kFp8;
  if (has_bytes && kind == kInt4) matrix = decoded(std::move(matrix));
  // Searching for scales makes loading twice as slow, and makes no more drafts right.
  if (matrix.encoding.is_plain()) matrix = quantise(std::move(matrix), kind, {});
}

struct DraftGraph : TokenGraph {
  explicit DraftGraph(const TokenGraph& graph) {
    const std::set<std::string> routers = routers_in(graph.nodes());
    for (Node node : graph.nodes()) {
      if (auto* embed = std::get_if<op::Embed>(&node.op)) coarsen(embed->table, kInt8);
      if (auto* stack = std::get_if<op::ExpertMatmul>(&node.op)) coarsen(stack->weights, kInt4);
      auto* matmul = std::get_if<op::Matmul>(&node.op);
      if (matmul != nullptr && !routers.contains(matmul->weights.name)) {
        coarsen(matmul->weights, node.outputs_only ? kInt8 : kInt4);
      }
      append(std::move(node));
    }
  }
};

}  // namespace

TokenGraph draft_graph(const TokenGraph& graph) { return DraftGraph(graph); }

}  // namespace tare
