// A graph whose rows are the tokens of sequences.
#pragma once

#include <string>
#include <vector>

#include "llm/ops/token_ops.h"

namespace tare {

struct AttentionOptions {
  int head_size = 0;
  float scale = 1;
  int window = 0;  ///< A token sees this many tokens, itself included. Zero sees all.
  DType cache_type = DType::kF32;
  bool is_causal = true;  ///< If not, a token sees all of its text, and the graph must pool.
  int image_span = 0;     ///< If not zero, a token sees all of its image, of up to so many tokens.
};

struct RoutingOptions {
  int chosen = 1;          ///< The experts that each token gets.
  bool normalises = true;  ///< Whether their weights are a softmax over them, rather than over all.
  std::vector<float> expert_scales = {};  ///< If there are any, each multiplies an expert's weight.
};

class TokenGraph : public Graph {
 public:
  /// The row of `table` [ids, width] for each token.
  Value embed(TensorSource table, op::Embed lookup = {});
  /// See op::ImageFeatures.
  Value image_features(Value x, int part);
  /// The angles of each token: its position times each frequency. Layers share one such value.
  Value rope_table(std::vector<float> frequencies, op::RopeTable table = {});
  /// Rotary position embedding. Of each head, the first two elements for each frequency turn. By
  /// default those are all.
  Value rope(Value x, Value rope_table, int head_size = 0);
  /// Stores the keys and values in a cache of their own, and attends to all of it so far.
  Value attention(Value queries, Value keys, Value values, const AttentionOptions& options);
  /// Attends to the cache of an earlier attention, and in the same way.
  Value attention_like(Value earlier, Value queries);
  /// A recurrent layer: the gated delta rule, with a state of its own in each sequence.
  Value delta(Value mixed, Value strengths, Value decays, Value gates, op::Delta rule,
              std::vector<float> parameters);
  /// Drops the rows of the tokens whose result nobody asked for.
  Value keep_outputs(Value x);
  /// In place of that: one row for each text. A step must then hold its texts whole.
  Value pool(Value x, op::Pool pooling);

  /// Each token's choices: the experts with the highest scores, and their weights.
  Value route(Value scores, RoutingOptions options);
  /// x * W^T for the matrix of each chosen expert: [chosen, width]. `name` is the stack's.
  Value expert_linear(Value x, Value topk, std::string name, std::vector<TensorSource> experts);
  /// The weighted sum of each token's rows.
  Value combine(Value x, Value topk);

  /// The first operation of that kind for which `holds` is true, or null.
  template <class T>
  [[nodiscard]] const T* find(bool (*holds)(const T&) = nullptr) const {
    for (const Node& node : nodes()) {
      const T* op = node.op.as<T>();
      if (op != nullptr && (holds == nullptr || holds(*op))) return op;
    }
    return nullptr;
  }
  /// A sequence that grows past this has other angles from its first token on. Zero if none does.
  [[nodiscard]] int short_context() const;

 private:
  int attention_layers_ = 0;
  int recurrent_layers_ = 0;
};

}  // namespace tare
