// A graph whose rows are the tokens of sequences.
#pragma once

#include <string>
#include <vector>

#include "graph/node.h"

namespace tare {

struct AttentionOptions {
  int head_size = 0;
  float scale = 1;
  int window = 0;  ///< A token sees this many tokens, itself included. Zero sees all.
  DType cache_type = DType::kF32;
};

struct RoutingOptions {
  int chosen = 1;          ///< The experts that each token gets.
  bool normalises = true;  ///< Whether their weights are a softmax over them, rather than over all.
  std::vector<float> expert_scales = {};  ///< If there are any, each multiplies an expert's weight.
};

class TokenGraph : public Graph {
 public:
  /// The row of `table` [ids, width] for each token's id.
  Value embed(TensorSource table);
  /// The turn of each token, by its position times each frequency. Layers share one such value.
  Value rotations(op::Rotations turns);
  /// Rotary position embedding. Of each head, the first two elements for each frequency turn. By
  /// default those are all.
  Value rotate(Value x, Value rotations, int head_size = 0);
  /// Stores the keys and values in a cache of their own, and attends to all of it so far.
  Value attention(Value queries, Value keys, Value values, const AttentionOptions& options);
  /// Attends to the cache of an earlier attention, and in the same way.
  Value attention_like(Value earlier, Value queries);
  /// A view of some of the columns. It cannot be the graph's result.
  Value columns(Value x, int first, int width);
  /// A recurrent layer: the gated delta rule, with a state of its own in each sequence.
  Value delta(Value mixed, Value strengths, Value decays, Value gates, op::Delta rule);
  /// Repeats a value of one column.
  Value spread(Value x, int width);
  /// Drops the rows of the tokens whose result nobody asked for.
  Value keep_outputs(Value x);

  /// Each token's choices: the experts with the highest scores, and their weights.
  Value route(Value scores, RoutingOptions options);
  /// x * W^T for the matrix of each chosen expert, which gives a row for each choice. Only
  /// operations on single elements, `expert_linear` and `mix` take such rows. `name` is the
  /// stack's.
  Value expert_linear(Value x, Value choices, std::string name, std::vector<TensorSource> experts);
  /// The weighted sum of each token's rows.
  Value mix(Value x, Value choices);

  /// A sequence that grows past this turns differently from its first token on. Zero if none does.
  [[nodiscard]] int short_context() const;
};

}  // namespace tare
