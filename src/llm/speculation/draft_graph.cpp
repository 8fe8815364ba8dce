#include "llm/speculation/draft_graph.h"

#include <utility>
#include <vector>

#include "layouts/encodings.h"
#include "layouts/integer/quantise.h"
#include "llm/ops/experts.h"

namespace tare {
namespace {

using namespace formats;

/// The weights that an encoded matrix stands for.
TensorSource decoded(TensorSource matrix) {
  TensorSource plain{matrix.name, DType::kF32, matrix.shape, {}};
  plain.read = [matrix = std::move(matrix)](int64_t offset, std::span<std::byte> into) {
    std::vector<std::byte> codes(matrix.encoding.row_bytes);
    std::vector<float> weights(matrix.shape[1]);
    const auto bytes = std::as_bytes(std::span(weights));
    for (int64_t done = 0; done < std::ssize(into); done += std::ssize(bytes)) {
      matrix.read((offset + done) / std::ssize(bytes) * std::ssize(codes), codes);
      format_of(matrix.encoding).decode_row(matrix.encoding, codes, weights);
      std::ranges::copy(bytes, into.begin() + done);
    }
  };
  return plain;
}

void coarsen(TensorSource& matrix, std::string_view format) {
  std::vector<LowRankUpdate> updates = std::move(matrix.updates);
  const bool has_bytes = !matrix.encoding.is_plain() && format_of(matrix.encoding).bits == 8;
  if (has_bytes && format == kInt4) matrix = decoded(std::move(matrix));
  // Searching for scales makes loading twice as slow, and makes no more drafts right.
  if (matrix.encoding.is_plain()) matrix = quantise(std::move(matrix), format, {});
  matrix.updates = std::move(updates);
}

struct DraftGraph : TokenGraph {
  explicit DraftGraph(const TokenGraph& graph) {
    const std::set<std::string> routers = routers_in(graph.nodes());
    for (Node node : graph.nodes()) {
      if (node.matrix && !routers.contains(node.matrix->name)) {
        const bool is_end =
            node.is<op::Embed>() || (node.is<op::Linear>() && node.results[0].outputs_only);
        coarsen(*node.matrix, is_end ? kInt8 : kInt4);
      }
      append(std::move(node));
    }
  }
};

}  // namespace

TokenGraph draft_graph(const TokenGraph& graph) { return DraftGraph(graph); }

}  // namespace tare
