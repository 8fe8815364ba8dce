// The rules by which a node absorbs the one that makes its input.
#include <optional>

#include "graph/rewrite.h"

namespace tare {
namespace {

using Combine = ElementwiseCall::Combine;

/// One operation with the effect of both, if their steps come in the order in which it takes them.
std::optional<op::Elementwise> compose(op::Elementwise first, const op::Elementwise& second) {
  if (second == op::Elementwise{}) return first;
  if (first.combine != Combine::kNone) return std::nullopt;
  if (first == op::Elementwise{}) return second;
  const bool activates = second.activation != Activation::kNone;
  if (second.scale != 1 || (activates && first.activation != Activation::kNone))
    return std::nullopt;
  if (activates) first.activation = second.activation;
  first.combine = second.combine;
  return first;
}

/// Has a node apply `then` to its result, if its kernel can. Any kernel can round its own.
bool extend(Node& node, const op::Elementwise& then) {
  if (auto* matmul = std::get_if<op::Matmul>(&node.op)) {
    const auto both = compose(matmul->then, then);
    if (!both || both->combine == Combine::kMultiply) return false;
    matmul->then = *both;
    return true;
  }
  if (auto* mix = std::get_if<op::Mix>(&node.op)) {
    const auto both = compose(mix->then, then);
    if (!both || both->combine == Combine::kMultiply || both->activation != Activation::kNone) {
      return false;
    }
    mix->then = *both;
    return true;
  }
  if (auto* first = std::get_if<op::Elementwise>(&node.op)) {
    const auto both = compose(*first, then);
    if (both) *first = *both;
    return both.has_value();
  }
  auto* groups = std::get_if<op::Groups>(&node.op);
  if (groups != nullptr && node.inputs.size() == 1 &&
      then == op::Elementwise{.combine = Combine::kAdd}) {
    groups->adds_residual = true;
    return true;
  }
  if (groups != nullptr && groups->adds_residual && groups->scale == 1 &&
      then == op::Elementwise{.scale = then.scale}) {
    groups->scale = then.scale;
    return true;
  }
  return then == op::Elementwise{} &&
         (groups != nullptr || is_product(node) || std::holds_alternative<op::Attention>(node.op) ||
          std::holds_alternative<op::Delta>(node.op));
}

/// Row i of `gates` becomes row 2i, and row i of `values` row 2i + 1.
op::Matmul interleave(const op::Matmul& gates, const op::Matmul& values) {
  const auto count = static_cast<int>(gates.weights.shape[0]);
  std::vector<int> rows;
  std::vector<float> bias;
  for (int i = 0; i < count; ++i) {
    rows.insert(rows.end(), {i, count + i});
    if (!gates.bias.empty()) bias.insert(bias.end(), {gates.bias[i], values.bias[i]});
  }
  return {select_rows(stack_rows({gates.weights, values.weights}), std::move(rows),
                      gates.weights.name + " | " + values.weights.name),
          std::move(bias), gates.then.activation};
}

/// A rule returns the node that replaces the one it is given.
class Absorber {
 public:
  explicit Absorber(std::vector<Node> nodes)
      : nodes_(std::move(nodes)),
        readers_(find_readers(nodes_)),
        shared_(shared_matrices(nodes_)) {}

  std::vector<Node> run() && {
    for (Node& node : nodes_) {
      for (const auto rule : {&Absorber::bias, &Absorber::gate, &Absorber::expert_gate,
                              &Absorber::elementwise, &Absorber::groups}) {
        if (auto fused = (this->*rule)(node)) {
          fused->dtype = node.dtype;
          node = std::move(*fused);
          break;
        }
      }
    }
    return drop_unused(nodes_);
  }

 private:
  [[nodiscard]] const Node& at(Value value) const { return nodes_[value.node]; }

  [[nodiscard]] bool is_absorbable(Value value) const {
    return readers_[value.node].size() == 1 && at(value).dtype == DType::kF32;
  }

  /// The operation that makes `value`, if it is an Op whose unrounded result has a single reader.
  template <class Op>
  [[nodiscard]] const Op* sole(Value value) const {
    return is_absorbable(value) ? std::get_if<Op>(&at(value).op) : nullptr;
  }

  [[nodiscard]] bool are_interleavable(const TensorSource& a, const TensorSource& b) const {
    return a.dtype == b.dtype && a.encoding == b.encoding && !shared_.contains(a.name) &&
           !shared_.contains(b.name);
  }

  static bool only_combines(const Node& node, Combine how) {
    const auto* op = std::get_if<op::Elementwise>(&node.op);
    return op != nullptr && *op == op::Elementwise{.combine = how};
  }

  [[nodiscard]] std::optional<Node> bias(const Node& node) const {
    if (!only_combines(node, Combine::kAdd)) return std::nullopt;
    const auto* matmul = sole<op::Matmul>(node.inputs[0]);
    const auto* constant = std::get_if<op::Constant>(&at(node.inputs[1]).op);
    if (matmul == nullptr || !matmul->is_linear() || !matmul->bias.empty() || constant == nullptr) {
      return std::nullopt;
    }
    Node fused = at(node.inputs[0]);
    std::get<op::Matmul>(fused.op).bias = constant->row;
    return fused;
  }

  /// activation(x * A) * (x * B) becomes one matmul on the interleaved rows of A and B.
  [[nodiscard]] std::optional<Node> gate(const Node& node) const {
    if (!only_combines(node, Combine::kMultiply)) return std::nullopt;
    for (const int side : {0, 1}) {
      const Value gates = node.inputs[side];
      const Value values = node.inputs[1 - side];
      const auto* a = sole<op::Matmul>(gates);
      const auto* b = sole<op::Matmul>(values);
      if (a == nullptr || b == nullptr || a->gate != Activation::kNone || a->then.scale != 1 ||
          a->then.activation == Activation::kNone || !b->is_linear() ||
          at(gates).inputs != at(values).inputs || a->bias.size() != b->bias.size() ||
          !are_interleavable(a->weights, b->weights)) {
        continue;
      }
      Node fused = at(gates);
      fused.op = interleave(*a, *b);
      return fused;
    }
    return std::nullopt;
  }

  /// The same for two stacks of experts, whose padding keeps each expert's rows together.
  [[nodiscard]] std::optional<Node> expert_gate(const Node& node) const {
    if (!only_combines(node, Combine::kMultiply)) return std::nullopt;
    const auto* gate = sole<op::Elementwise>(node.inputs[0]);
    if (gate == nullptr || gate->activation == Activation::kNone ||
        *gate != op::Elementwise{.activation = gate->activation}) {
      return std::nullopt;
    }
    const Value gates = at(node.inputs[0]).inputs[0];
    const auto* a = sole<op::ExpertMatmul>(gates);
    const auto* b = sole<op::ExpertMatmul>(node.inputs[1]);
    if (a == nullptr || b == nullptr || a->gate != Activation::kNone || b->gate != a->gate ||
        at(gates).inputs != at(node.inputs[1]).inputs || a->experts != b->experts ||
        !are_interleavable(a->weights, b->weights)) {
      return std::nullopt;
    }
    Node fused = at(gates);
    auto& both = std::get<op::ExpertMatmul>(fused.op);
    both.weights = interleave({a->weights}, {b->weights}).weights;
    both.gate = gate->activation;
    return fused;
  }

  /// A scale, an activation, a sum, a product or a rounding joins the kernel before it.
  [[nodiscard]] std::optional<Node> elementwise(const Node& node) const {
    const auto* then = std::get_if<op::Elementwise>(&node.op);
    if (then == nullptr) return std::nullopt;
    const bool combines = then->combine != Combine::kNone;
    for (int side = combines && only_combines(node, then->combine) ? 1 : 0; side >= 0; --side) {
      if (!is_absorbable(node.inputs[side]) || at(node.inputs[side]).width != node.width) continue;
      Node fused = at(node.inputs[side]);
      if (!extend(fused, *then)) continue;
      if (combines) fused.inputs.push_back(node.inputs[1 - side]);
      return fused;
    }
    return std::nullopt;
  }

  /// Norm, rotation and storing become one pass, if they come in that order.
  [[nodiscard]] std::optional<Node> groups(const Node& node) const {
    const auto* second = std::get_if<op::Groups>(&node.op);
    if (second == nullptr || !second->norm_weights.empty()) return std::nullopt;
    const auto* first = sole<op::Groups>(node.inputs[0]);
    if (first == nullptr || first->size != second->size || first->adds_residual)
      return std::nullopt;
    Node fused = at(node.inputs[0]);
    if (node.inputs.size() > 1) {
      if (fused.inputs.size() > 1) return std::nullopt;
      fused.inputs.push_back(node.inputs[1]);
    }
    std::get<op::Groups>(fused.op).target = second->target;
    return fused;
  }

  std::vector<Node> nodes_;
  std::vector<std::vector<int>> readers_;
  std::set<std::string> shared_;
};

}  // namespace

std::vector<Node> absorb_inputs(std::vector<Node> nodes) {
  return Absorber(std::move(nodes)).run();
}

}  // namespace tare
