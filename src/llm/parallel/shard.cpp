#include "llm/parallel/shard.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

#include "core/error.h"
#include "core/slices.h"
#include "layouts/encodings.h"
#include "llm/ops/experts.h"

namespace tare {
namespace {

/// The fewest columns at which a matrix can be cut.
int64_t column_step(const TensorSource& matrix) {
  if (matrix.encoding.is_plain()) return 1;
  const int step = format_of(matrix.encoding).column_step;
  return step > 0 && matrix.shape[1] % step == 0 ? step : matrix.shape[1];
}

TensorSource some_rows(const TensorSource& matrix, int first, int end) {
  return slice_rows(matrix, first, end - first, fmt::format("{}[{}:{}]", matrix.name, first, end));
}

TensorSource some_columns(const TensorSource& matrix, int first, int end) {
  const int64_t whole_row = matrix.bytes() / matrix.shape[0];
  const int64_t skipped = whole_row * first / matrix.shape[1];
  const int64_t kept = whole_row * (end - first) / matrix.shape[1];
  TensorSource part = matrix;
  part.name = fmt::format("{}[:, {}:{}]", matrix.name, first, end);
  part.shape[1] = end - first;
  if (!part.encoding.is_plain()) part.encoding.row_bytes = kept;
  for (LowRankUpdate& update : part.updates) {
    update.down = std::make_shared<TensorSource>(some_columns(*update.down, first, end));
  }
  part.read = [=, read = matrix.read](int64_t offset, std::span<std::byte> into) {
    const int64_t count = std::ssize(into) / kept;
    const int64_t at_once =
        std::clamp<int64_t>((4 << 20) / whole_row, 1, std::max<int64_t>(count, 1));
    std::vector<std::byte> rows(at_once * whole_row);
    for (int64_t row = 0; row < count; ++row) {
      if (row % at_once == 0) {
        read((offset / kept + row) * whole_row,
             std::span(rows).first(std::min(at_once, count - row) * whole_row));
      }
      std::copy_n(&rows[row % at_once * whole_row + skipped], kept, &into[row * kept]);
    }
  };
  return part;
}

/// A graph that takes nodes as they are.
struct OpenGraph : TokenGraph {
  using TokenGraph::append;
};

class Sharder {
 public:
  Sharder(const std::vector<Node>& nodes, Exchange& exchange)
      : nodes_(nodes),
        exchange_(exchange),
        readers_(find_readers(nodes)),
        shared_(shared_matrices(nodes)),
        groups_(nodes.size()) {
    std::vector<bool> is_seen(nodes.size());
    for (int index = 0; index < std::ssize(nodes); ++index) {
      if (is_seen[index] || !nodes[index].is<op::Linear>()) continue;
      const std::vector<int> region = region_of(index);
      const int64_t groups = groups_in(region);
      for (const int member : region) {
        is_seen[member] = true;
        groups_[member] = groups;
      }
    }
  }

  Shard run() && {
    std::map<std::string, int64_t> undivided;
    std::map<std::string, int64_t> all;
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      Node node = nodes_[index];
      for (Value& input : node.inputs) input.node = moved_[input.node].node;
      const std::optional<TensorSource>& matrix = nodes_[index].matrix;
      const std::optional<Value> divided = divide(index, node);
      const Value own = divided ? *divided : graph_.append(std::move(node));
      moved_.push_back(own);
      if (!matrix) continue;
      all[matrix->name] = matrix->elements();
      if (!divided) undivided[matrix->name] = matrix->elements();
    }
    if (groups_.back() > 0) {
      const Node& last = nodes_.back();
      graph_.append(
          {exchange_.gather(bounds(last.width(), groups_.back())), {moved_.back()}, last.results});
    }
    const auto total = [](const auto& matrices) {
      double values = 0;
      for (const auto& [name, count] : matrices) values += static_cast<double>(count);
      return values;
    };
    return {std::move(graph_), total(undivided) / std::max(total(all), 1.0)};
  }

 private:
  /// The nodes that are joined to this one other than through a matrix or a RoPE table.
  [[nodiscard]] std::vector<int> region_of(int start) const {
    std::vector<int> region = {start};
    std::set<int> found = {start};
    for (size_t next = 0; next < region.size(); ++next) {
      const int index = region[next];
      const auto visit = [&](int other) {
        if (found.insert(other).second) region.push_back(other);
      };
      for (const int reader : readers_[index]) {
        if (!nodes_[reader].is<op::Linear>()) visit(reader);
      }
      if (nodes_[index].is<op::Linear>()) continue;
      for (const Value input : nodes_[index].inputs) {
        if (!nodes_[input.node].is<op::RopeTable>()) visit(input.node);
      }
    }
    return region;
  }

  /// Into how many equal groups of columns all of a region's values fall. Zero: too few.
  [[nodiscard]] int64_t groups_in(const std::vector<int>& region) const {
    int64_t groups = 0;
    int64_t tiles = 0;
    for (const int index : region) {
      const Node& node = nodes_[index];
      groups = std::gcd(groups, node.width());
      tiles = std::gcd(tiles, node.width() % kRowAlignment == 0 ? node.width() / kRowAlignment : 1);
      if (node.is<op::Linear>()) {
        // A matrix is cut one way only, and its input must not come from this very region.
        const int x = node.inputs[0].node;
        if (shared_.contains(node.matrix->name) || groups_[x] > 0 ||
            std::ranges::count(region, x) > 0) {
          return 0;
        }
      } else if (const int group = node.op.column_group(); group > 0) {
        groups = std::gcd(groups, node.width() / group);
      } else {
        return 0;
      }
      for (const int reader : readers_[index]) {
        if (!nodes_[reader].is<op::Linear>()) continue;
        const TensorSource& matrix = *nodes_[reader].matrix;
        if (groups_[reader] > 0 || shared_.contains(matrix.name)) return 0;
        groups = std::gcd(groups, node.width() / column_step(matrix));
      }
    }
    return coarsened(groups, tiles);
  }

  /// Whole tiles need no padding.
  [[nodiscard]] int64_t coarsened(int64_t groups, int64_t tiles) const {
    if (std::gcd(groups, tiles) >= exchange_.size) return std::gcd(groups, tiles);
    return groups >= exchange_.size ? groups : 0;
  }

  [[nodiscard]] Bounds bounds(int64_t width, int64_t groups) const {
    Bounds all;
    for (int rank = 0; rank <= exchange_.size; ++rank) {
      all.push_back(static_cast<int>(groups * rank / exchange_.size * (width / groups)));
    }
    return all;
  }

  /// Appends an ExpertLinear or a Combine with this rank's experts, of `total`.
  Value divide_experts(Node node, int total) {
    const auto first_of = [&](int rank) {
      return static_cast<int>(comm::first_station(rank, exchange_.size, total));
    };
    const int first = first_of(exchange_.rank);
    const int count = first_of(exchange_.rank + 1) - first;
    if (node.is<op::ExpertLinear>()) {
      // A stack cannot be empty. A rank without experts holds one, which its Combine leaves out.
      keep_experts(node, {first, std::max(count, 1)});
      return graph_.append(std::move(node));
    }
    keep_experts(node, {first, count});
    const std::vector<Type> whole = node.results;
    return graph_.append({exchange_.sum_of_experts(), {graph_.append(std::move(node))}, whole});
  }

  /// Appends this rank's part of a node, if it is divided.
  std::optional<Value> divide(int index, Node node) {
    const auto* stack = node.op.as<op::ExpertLinear>();
    if ((stack != nullptr && !stack->is_per_head) || node.is<op::Combine>()) {
      const Node& route = nodes_[nodes_[index].inputs[1].node];
      return divide_experts(std::move(node), nodes_[route.inputs.at(0).node].width());
    }
    const int rank = exchange_.rank;
    const bool is_linear = node.is<op::Linear>();
    if (groups_[index] > 0) {
      const Bounds cut = bounds(node.width(), groups_[index]);
      if (is_linear) node.matrix = some_rows(*node.matrix, cut[rank], cut[rank + 1]);
      if (node.is<op::Constant>() || node.is<op::Attention>()) {
        const auto at = [&](int column) {
          return node.vector.begin() + std::ssize(node.vector) * column / node.width();
        };
        node.vector = {at(cut[rank]), at(cut[rank + 1])};
      }
      node.results[0].shape.back() = cut[rank + 1] - cut[rank];
      return graph_.append(std::move(node));
    }

    // An embedding is cut into columns, and so is a head that is tied to it.
    const bool is_embed = node.is<op::Embed>();
    if (!is_embed && !is_linear) return std::nullopt;
    TensorSource& matrix = *node.matrix;
    const int64_t columns = matrix.shape[1];
    int64_t groups = is_embed ? 0 : groups_[nodes_[index].inputs[0].node];
    const bool has_share = groups > 0;
    if (is_embed || shared_.contains(matrix.name)) {
      groups = coarsened(columns / column_step(matrix),
                         columns % kRowAlignment == 0 ? columns / kRowAlignment : 1);
    }
    if (groups == 0) return std::nullopt;
    const Bounds cut = bounds(columns, groups);
    const int own = cut[rank + 1] - cut[rank];
    matrix = some_columns(matrix, cut[rank], cut[rank + 1]);
    const std::vector<Type> whole = node.results;
    if (is_embed) {
      node.results[0].shape.back() = own;
      return graph_.append({exchange_.gather(cut), {graph_.append(std::move(node))}, whole});
    }
    if (!has_share)
      node.inputs[0] =
          graph_.append({exchange_.share(cut), node.inputs, {whole[0].with_width(own)}});
    return graph_.append({exchange_.sum(), {graph_.append(std::move(node))}, whole});
  }

  const std::vector<Node>& nodes_;
  Exchange& exchange_;
  std::vector<std::vector<int>> readers_;
  std::set<std::string> shared_;
  std::vector<int64_t> groups_;  // Of each node's region, if that is divided.
  OpenGraph graph_;
  std::vector<Value> moved_;
};

}  // namespace

Shard shard_graph(const TokenGraph& whole, Exchange& exchange) {
  if (exchange.size == 1) return {whole};
  return Sharder(whole.nodes(), exchange).run();
}

}  // namespace tare
