#include "compiler/fused.h"

#include <cmath>

#include "compiler/launcher.h"

namespace tare::fused {
namespace {

std::string_view word_for(Activation activation) {
  constexpr std::string_view kWords[] = {"", "silu", "gelu", "tanh", "relu", "sigmoid", "gelu"};
  return kWords[static_cast<int>(activation)];
}

std::string_view word_if(bool condition, std::string_view word) { return condition ? word : ""; }

Steps joined(Steps first, const Steps& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

NormRopeCalls calls_of(const Launcher& at, const std::vector<int>& nodes) {
  NormRopeCalls all;
  for (const int index : nodes) all.calls[all.count++] = at.norm_rope(index);
  return all;
}

}  // namespace

Steps Elementwise::steps(const PlanNode& /*node*/) const {
  using enum ElementwiseCall::Combine;
  return {word_if(scale != 1, "scale"), word_for(activation), word_if(combine == kAdd, "add"),
          word_if(combine == kMultiply, "multiply")};
}

void Elementwise::launch(Launcher& at) const {
  kernels::elementwise(at.device(),
                       {at.input(0), at.out(), scale, activation, combine, at.input(1)});
}

Steps Matmul::steps(const PlanNode& node) const {
  return joined({"matmul", word_if(!node.vector.empty(), "bias"), word_for(gate),
                 word_if(gate != Activation::kNone, "gate")},
                then.steps(node));
}

void Matmul::launch(Launcher& at) const {
  if (!at.launch().epilogue.empty()) {
    return at.multiply({at.input(0), IntoHeads{calls_of(at, at.launch().epilogue), at.vector()}});
  }
  at.multiply({at.input(0), IntoRows{.out = at.out(),
                                     .bias = at.vector(),
                                     .gate = gate,
                                     .scale = then.scale,
                                     .activation = then.activation,
                                     .residual = at.input(1)}});
}

Steps ExpertMatmul::steps(const PlanNode& /*node*/) const {
  return {"experts", word_for(gate), word_if(gate != Activation::kNone, "gate")};
}

void ExpertMatmul::launch(Launcher& at) const {
  at.multiply({at.input(0), ByExpert{at.out(), {at.input(1), experts}, gate}});
}

double ExpertMatmul::share_read(const PlanNode& node, int rows) const {
  return 1 - std::pow(1 - static_cast<double>(node.rows_each) / total, rows);
}

Steps Combine::steps(const PlanNode& node) const { return joined({"mix"}, then.steps(node)); }

void Combine::launch(Launcher& at) const {
  kernels::combine_experts(
      at.device(), {at.input(0), {at.input(1), experts}, at.out(), then.scale, at.input(2)});
}

Steps NormRope::steps(const PlanNode& node) const {
  return {word_if(!node.vector.empty(), "norm"),
          word_if(node.inputs.size() > 1, adds_residual ? "add" : "rotate"),
          word_if(scale != 1, "scale"), word_if(is_cache(node), "KV write")};
}

void NormRope::launch(Launcher& at) {
  const NormRopeCalls all = calls_of(at, at.launch().nodes);
  kernels::norm_rope(at.device(), std::span(all.calls).first(all.count));
}

NormRopeCall NormRope::call(const Launcher& at) const {
  const bool is_stored = target != NormRopeCall::Target::kRows;
  const auto part = target == NormRopeCall::Target::kKeys ? kv::Part::kKeys : kv::Part::kValues;
  const auto [cache, places] = is_stored ? at.batch().target(layer, part) : Batch::CacheTarget{};
  return {.x = at.input(0),
          .group_size = size,
          .norm_weights = at.vector(),
          .epsilon = epsilon,
          .rope_table = adds_residual ? Rows{} : at.input(1),
          .target = target,
          .out = is_stored ? Rows{} : at.out(),
          .cache = cache,
          .places = places,
          .residual = adds_residual ? at.input(1) : Rows{},
          .scale = scale};
}

}  // namespace tare::fused
