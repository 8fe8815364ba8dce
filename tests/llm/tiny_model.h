// A model small enough to run on a GPU's CUDA emulator.
#pragma once

#include <fmt/format.h>

#include <random>
#include <string>
#include <vector>

#include "tare/request.h"

namespace tare {

constexpr int kTinyVocabulary = 100;

/// For RandomModel. Without a window, each token sees all before it.
inline std::string tiny_shape(int window = 0, int layers = 2) {
  return fmt::format(
      R"({{"model_type": "mistral", "vocab_size": {}, "hidden_size": 128, "intermediate_size": 128,
           "num_hidden_layers": {}, "num_attention_heads": 2, "num_key_value_heads": 1,
           "max_position_embeddings": 128, "sliding_window": {}}})",
      kTinyVocabulary, layers, window > 0 ? std::to_string(window) : "null");
}

/// Gemma 3, whose last layer alone has no window.
inline std::string tiny_window_shape(int layers = 3, int window = 20, int context = 512) {
  return fmt::format(
      R"({{"model_type": "gemma3_text", "vocab_size": {0}, "hidden_size": 32, "head_dim": 32,
           "intermediate_size": 32, "num_hidden_layers": {1}, "sliding_window_pattern": {1},
           "num_attention_heads": 1, "num_key_value_heads": 1, "query_pre_attn_scalar": 1,
           "sliding_window": {2}, "max_position_embeddings": {3}}})",
      kTinyVocabulary, layers, window, context);
}

/// A recurrent layer and then one with attention, each with a mixture of experts if asked.
inline std::string tiny_recurrent_shape(bool has_experts = false) {
  return fmt::format(
      R"({{"model_type": "qwen3_5{}_text", "vocab_size": {}, "hidden_size": 64,
           "intermediate_size": 64, "num_hidden_layers": 2, "full_attention_interval": 2,
           "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
           "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
           "linear_value_head_dim": 32, "num_experts": 3, "num_experts_per_tok": 2,
           "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
           "initializer_range": 0.1, "max_position_embeddings": 128}})",
      has_experts ? "_moe" : "", kTinyVocabulary);
}

/// A layer of Mamba-2, whose matrices are padded on both sides, and then one with attention.
inline std::string tiny_mamba_shape() {
  return fmt::format(
      R"({{"model_type": "granitemoehybrid", "vocab_size": {}, "hidden_size": 40,
           "shared_intermediate_size": 64, "num_local_experts": 0, "num_hidden_layers": 2,
           "layer_types": ["mamba", "attention"], "num_attention_heads": 2,
           "num_key_value_heads": 1, "head_dim": 32, "attention_multiplier": 0.2,
           "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 36,
           "initializer_range": 0.1, "max_position_embeddings": 128}})",
      kTinyVocabulary);
}

inline std::vector<Token> random_tokens(int count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(random() % kTinyVocabulary);
  return tokens;
}

}  // namespace tare
