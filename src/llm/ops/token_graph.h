// A graph whose rows are the tokens of sequences.
#pragma once

#include <optional>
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
  float cap = 0;          ///< As in AttentionCall.
  std::vector<float> sinks = {};  ///< One for each head of queries, or none.
  int image_span = 0;  ///< If not zero, a token sees all of its image, of up to so many tokens.
};

struct RoutingOptions {
  int chosen = 1;  ///< The experts that each token gets.
  RoutingRule rule = {};
  std::vector<float> per_expert = {};  ///< As the vector of op::TopK, if there is one.
};

class TokenGraph : public Graph {
 public:
  /// The row of `table` [ids, width] for each token.
  Value embed(TensorSource table, op::Embed lookup = {});
  /// See op::ImageFeatures.
  Value image_features(Value x, int part);
  /// The angles of each token: its position times each frequency. Layers share one such value.
  Value rope_table(std::vector<float> frequencies, RopeScaling scaling = {},
                   RopeSections sections = {});
  /// Rotary position embedding. Of each head, the first two elements for each frequency turn. By
  /// default those are all.
  Value rope(Value x, Value rope_table, int head_size = 0);
  /// Stores the keys and values in a cache of their own, and attends to all of it so far.
  Value attention(Value queries, Value keys, Value values, const AttentionOptions& options);
  /// Attends to the cache of an earlier attention, and in the same way.
  Value attention_like(Value earlier, Value queries);
  /// Stores one vector for each token, which every head has as both key and value. Its width must
  /// be a multiple of 64.
  Value latent_attention(Value queries, Value latents, const AttentionOptions& options);
  /// A value of that shape, which is [heads * size] or [heads, size], as each of the `parts` is. A
  /// head has the columns of the parts' heads in turn, cut or padded with zeros to its size.
  Value join_heads(std::vector<Value> parts, int heads, std::vector<int> shape);
  /// For x [heads, width]: each head times the transpose of a matrix of its own.
  Value head_linear(Value x, std::string name, std::vector<TensorSource> matrices);
  /// A recurrent layer: the gated delta rule or Mamba-2, with a state of its own in each sequence.
  Value delta(Value mixed, Value strengths, Value decays, Value gates, op::Delta rule,
              std::vector<float> parameters);
  /// Multiplies each column by its own factor.
  Value scale_columns(Value x, std::vector<float> factors);
  /// Drops the rows of the tokens whose result nobody asked for.
  Value keep_outputs(Value x);
  /// In place of that: one row for each text. A step must then hold its texts whole.
  Value pool(Value x, op::Pool pooling);

  /// Each token's choices: the experts with the highest scores, and their weights.
  Value route(Value scores, RoutingOptions options);
  /// x * W^T for the matrix of each chosen expert: [chosen, width]. `name` is the stack's.
  Value expert_linear(Value x, Value topk, std::string name, std::vector<TensorSource> experts);
  /// Adds to each row the bias of its expert, from `biases` [experts, width].
  Value add_expert_bias(Value x, Value topk, const TensorSource& biases);
  /// It halves the width.
  Value clamped_gate(Value x, op::ClampedGate gate);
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
  /// That of the ropes which change with a sequence's length, if any does.
  [[nodiscard]] RopeScaling changing_rope() const;

 private:
  Value attend(Value queries, Value keys, Value values, const AttentionOptions& options,
               bool is_latent);

  std::optional<Value> every_head_;  ///< The top k of `head_linear`.
  int attention_layers_ = 0;
  int recurrent_layers_ = 0;
};

}  // namespace tare
