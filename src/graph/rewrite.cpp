#include "graph/rewrite.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

namespace tare {
namespace {

using Combine = ElementwiseCall::Combine;

/// Copies nodes into a new list, whose inputs it renumbers.
class Rebuilder {
 public:
  explicit Rebuilder(size_t count) : moved_(count) {}

  [[nodiscard]] Node renumbered(Node node) const {
    for (Value& input : node.inputs) input = moved_[input.node];
    return node;
  }
  Value append(Node node) {
    nodes.push_back(std::move(node));
    return {static_cast<int>(nodes.size()) - 1};
  }
  void replace(size_t old, Node node) { moved_[old] = append(std::move(node)); }

  std::vector<Node> nodes;

 private:
  std::vector<Value> moved_;
};

std::vector<Node> drop_unused(const std::vector<Node>& nodes) {
  std::vector<bool> used(nodes.size());
  used.back() = true;
  for (size_t i = nodes.size(); i-- > 0;) {
    if (!used[i]) continue;
    for (const Value input : nodes[i].inputs) used[input.node] = true;
  }
  Rebuilder kept(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (used[i]) kept.replace(i, kept.renumbered(nodes[i]));
  }
  return std::move(kept.nodes);
}

/// The names of matrices that several nodes use. Each is held once, so it cannot be rearranged.
std::set<std::string> shared_matrices(const std::vector<Node>& nodes) {
  std::set<std::string> seen;
  std::set<std::string> shared;
  for (const Node& node : nodes) {
    const TensorSource* matrix = matrix_of(node);
    if (matrix != nullptr && !seen.insert(matrix->name).second) shared.insert(matrix->name);
  }
  return shared;
}

/// Lets each node absorb those that only it reads. A rule returns the node that replaces it.
class Absorber {
 public:
  explicit Absorber(std::vector<Node> nodes)
      : nodes_(std::move(nodes)), readers_(nodes_.size()), shared_(shared_matrices(nodes_)) {
    for (const Node& node : nodes_) {
      for (const Value input : node.inputs) ++readers_[input.node];
    }
  }

  std::vector<Node> run() && {
    for (Node& node : nodes_) {
      for (const auto rule : {&Absorber::bias, &Absorber::residual, &Absorber::gate,
                              &Absorber::groups, &Absorber::rounding}) {
        if (auto fused = (this->*rule)(node)) {
          node = std::move(*fused);
          break;
        }
      }
    }
    return drop_unused(nodes_);
  }

 private:
  [[nodiscard]] const Node& at(Value value) const { return nodes_[value.node]; }

  /// The operation that makes `value`, if it is an Op whose unrounded result has a single reader.
  template <class Op>
  [[nodiscard]] const Op* sole(Value value) const {
    const bool absorbable = readers_[value.node] == 1 && at(value).dtype == DType::kF32;
    return absorbable ? std::get_if<Op>(&at(value).op) : nullptr;
  }

  /// The same for a matmul whose epilogue stops at the bias.
  [[nodiscard]] const op::Matmul* sole_linear(Value value) const {
    const auto* matmul = sole<op::Matmul>(value);
    const bool linear = matmul != nullptr && matmul->gate == Activation::kNone;
    return linear && at(value).inputs.size() == 1 ? matmul : nullptr;
  }

  static bool only_combines(const Node& node, Combine how) {
    const auto* op = std::get_if<op::Elementwise>(&node.op);
    return op != nullptr && op->combine == how && op->scale == 1 &&
           op->activation == Activation::kNone;
  }

  [[nodiscard]] std::optional<Node> bias(const Node& node) const {
    if (!only_combines(node, Combine::kAdd)) return std::nullopt;
    const auto* matmul = sole_linear(node.inputs[0]);
    const auto* constant = std::get_if<op::Constant>(&at(node.inputs[1]).op);
    if (matmul == nullptr || !matmul->bias.empty() || constant == nullptr) return std::nullopt;
    Node fused = at(node.inputs[0]);
    std::get<op::Matmul>(fused.op).bias = constant->row;
    return fused;
  }

  [[nodiscard]] std::optional<Node> residual(const Node& node) const {
    if (!only_combines(node, Combine::kAdd)) return std::nullopt;
    for (const int side : {1, 0}) {
      const Value product = node.inputs[side];
      if (sole<op::Matmul>(product) == nullptr || at(product).inputs.size() > 1) continue;
      Node fused = at(product);
      fused.inputs.push_back(node.inputs[1 - side]);
      return fused;
    }
    return std::nullopt;
  }

  /// activation(x * A) * (x * B) becomes one matmul on the interleaved rows of A and B.
  [[nodiscard]] std::optional<Node> gate(const Node& node) const {
    if (!only_combines(node, Combine::kMultiply)) return std::nullopt;
    for (const int side : {0, 1}) {
      const auto* activation = sole<op::Elementwise>(node.inputs[side]);
      if (activation == nullptr || activation->activation == Activation::kNone) continue;
      const Value gates = at(node.inputs[side]).inputs[0];
      const Value values = node.inputs[1 - side];
      const op::Matmul* a = sole_linear(gates);
      const op::Matmul* b = sole_linear(values);
      if (a == nullptr || b == nullptr || at(gates).inputs != at(values).inputs ||
          a->weights.dtype != b->weights.dtype || a->weights.encoding != b->weights.encoding ||
          a->bias.size() != b->bias.size() || shared_.contains(a->weights.name) ||
          shared_.contains(b->weights.name)) {
        continue;
      }
      op::Matmul both{interleave_rows(a->weights, b->weights), {}, activation->activation};
      for (size_t i = 0; i < a->bias.size(); ++i) {
        both.bias.insert(both.bias.end(), {a->bias[i], b->bias[i]});
      }
      Node fused = at(gates);
      fused.op = std::move(both);
      return fused;
    }
    return std::nullopt;
  }

  /// Norm, rotation and storing become one pass, if they come in that order.
  [[nodiscard]] std::optional<Node> groups(const Node& node) const {
    const auto* second = std::get_if<op::Groups>(&node.op);
    if (second == nullptr || !second->norm_weights.empty()) return std::nullopt;
    const auto* first = sole<op::Groups>(node.inputs[0]);
    if (first == nullptr || first->size != second->size) return std::nullopt;
    Node fused = at(node.inputs[0]);
    if (node.inputs.size() > 1) {
      if (fused.inputs.size() > 1) return std::nullopt;
      fused.inputs.push_back(node.inputs[1]);
    }
    std::get<op::Groups>(fused.op).target = second->target;
    fused.dtype = node.dtype;
    return fused;
  }

  /// A kernel rounds its own result.
  [[nodiscard]] std::optional<Node> rounding(const Node& node) const {
    if (!only_combines(node, Combine::kNone) || node.dtype == DType::kF32) return std::nullopt;
    const Value x = node.inputs[0];
    if (sole<op::Matmul>(x) == nullptr && sole<op::Groups>(x) == nullptr &&
        sole<op::Attention>(x) == nullptr && sole<op::Elementwise>(x) == nullptr) {
      return std::nullopt;
    }
    Node fused = at(x);
    fused.dtype = node.dtype;
    return fused;
  }

  std::vector<Node> nodes_;
  std::vector<int> readers_;
  std::set<std::string> shared_;
};

/// For each node, the plain matmuls that can be stacked with it, itself included, in order.
std::vector<std::vector<size_t>> find_siblings(const std::vector<Node>& nodes) {
  // Operands and the result must be whole, padded rows, which a view is not.
  std::vector<bool> whole(nodes.size());
  whole.back() = true;
  for (const Node& node : nodes) {
    if (std::holds_alternative<op::Matmul>(node.op) ||
        std::holds_alternative<op::Attention>(node.op)) {
      whole[node.inputs[0].node] = true;
    }
  }
  const std::set<std::string> shared = shared_matrices(nodes);
  std::map<std::tuple<int, DType, Encoding, bool>, std::vector<size_t>> families;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = nodes[i];
    const auto* matmul = std::get_if<op::Matmul>(&node.op);
    if (matmul == nullptr || matmul->gate != Activation::kNone || node.inputs.size() > 1 ||
        node.dtype != DType::kF32 || whole[i] || shared.contains(matmul->weights.name)) {
      continue;
    }
    families[{node.inputs[0].node, matmul->weights.dtype, matmul->weights.encoding,
              matmul->bias.empty()}]
        .push_back(i);
  }
  std::vector<std::vector<size_t>> siblings(nodes.size());
  for (const auto& [key, family] : families) {
    for (const size_t member : family) siblings[member] = family;
  }
  return siblings;
}

/// Matmuls of one input become one matmul on their stacked rows, and views of its result.
std::vector<Node> stack_siblings(const std::vector<Node>& nodes) {
  const auto siblings = find_siblings(nodes);
  Rebuilder out(nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (siblings[i].size() < 2) {
      out.replace(i, out.renumbered(nodes[i]));
      continue;
    }
    if (siblings[i][0] != i) continue;
    std::vector<TensorSource> parts;
    std::vector<float> bias;
    for (const size_t member : siblings[i]) {
      const auto& matmul = std::get<op::Matmul>(nodes[member].op);
      parts.push_back(matmul.weights);
      bias.insert(bias.end(), matmul.bias.begin(), matmul.bias.end());
    }
    Node stacked = out.renumbered(nodes[i]);
    stacked.op = op::Matmul{stack_rows(std::move(parts)), std::move(bias)};
    stacked.width = static_cast<int>(matrix_of(stacked)->shape[0]);
    const Value all = out.append(std::move(stacked));
    int first = 0;
    for (const size_t member : siblings[i]) {
      const Node& part = nodes[member];
      out.replace(member, {op::Columns{first}, {all}, part.width, part.dtype, part.outputs_only});
      first += part.width;
    }
  }
  return std::move(out.nodes);
}

}  // namespace

std::vector<Node> insert_roundings(const std::vector<Node>& nodes,
                                   const std::function<DType(DType stored)>& operand_type) {
  Rebuilder out(nodes.size());
  std::map<std::pair<int, DType>, Value> rounded;
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node node = out.renumbered(nodes[i]);
    DType wanted = DType::kF32;
    if (const auto* matmul = std::get_if<op::Matmul>(&node.op)) {
      wanted = operand_type(matmul->weights.dtype);
    } else if (std::holds_alternative<op::Attention>(node.op)) {
      wanted = operand_type(out.nodes[node.inputs[1].node].dtype);
    }
    if (wanted != DType::kF32) {
      const Value x = node.inputs[0];
      const auto [entry, is_new] = rounded.try_emplace({x.node, wanted});
      if (is_new) {
        entry->second = out.append(
            {op::Elementwise{}, {x}, out.nodes[x.node].width, wanted, node.outputs_only});
      }
      node.inputs[0] = entry->second;
    }
    out.replace(i, std::move(node));
  }
  return drop_unused(out.nodes);
}

std::vector<Node> fuse(std::vector<Node> nodes) {
  return stack_siblings(Absorber(std::move(nodes)).run());
}

}  // namespace tare
