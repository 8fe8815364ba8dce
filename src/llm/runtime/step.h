// One step: its segments, and what the kernels need to know of them on their device.
#pragma once

#include <optional>
#include <span>

#include "kernels/matmul/matmul.h"
#include "kernels/sampling/sampling.h"
#include "llm/ops/token_batch.h"
#include "llm/ops/token_graph.h"
#include "llm/vision/placed_image.h"

namespace tare {

/// The most that one step may hold, and the size of the KV pool.
struct Capacity {
  int tokens = 0;
  int outputs = 0;
  int pages = 0;
  int copies = 0;  ///< With a lossy cache, the exact copies of pages. See KvStore.
  int states = 0;  ///< With recurrent layers, the slots for their states. See StateStore.
};

/// Consecutive tokens of one sequence.
struct Segment {
  /// Of a text that is pooled, as in Request.
  struct Parts {
    int instruction = 0;
    int pair_start = 0;
  };

  /// If the runner `runs_ahead`, ~i stands for sampled token i of the step before.
  std::span<const int32_t> tokens;
  int position = 0;  ///< Of the first of them.
  /// The sequence's pages as [block][table], from position 0 through these tokens. A window table
  /// needs none before PageLayout::window_start.
  std::span<const int32_t> pages;
  /// Whether these tokens were given rather than generated. It chooses a GPU's kernels.
  bool is_prompt = false;
  /// One for each of the last tokens, whose logits are computed. They point to host memory.
  std::span<const SamplingParams> sampling;
  /// With a lossy cache, the exact copy of each block. Only the first block needs one, and those
  /// that these tokens lie in.
  std::span<const int32_t> copies = {};
  /// Zero, unless the sequence is too long for a rope's short context. Then it is the prompt's
  /// length for a dynamic rope, which turns later tokens by their own, and for LongRoPE any one
  /// number.
  int rope_length = 0;
  StateUse state = {};
  /// In place of `sampling`: so many of the last tokens have results that are only read, not
  /// sampled.
  int hidden_states = 0;
  int adapter = -1;  ///< The number of its LoRA adapter, if it has one.
  Parts parts = {};
  /// All of the sequence's. Those that these tokens belong to have their features.
  PlacedImages images = {};
};

/// What a graph that pools wants of its steps.
struct TextRules {
  bool takes_instruction;  ///< As in op::Pool.
  int padding_token;       ///< As in op::Embed.

  /// Nothing, if the graph does not pool.
  static std::optional<TextRules> of(const TokenGraph& graph);
};

class Step : public TokenBatch {
 public:
  Step(dev::Device& device, const KvStore& store, const Capacity& capacity, int vocabulary,
       std::optional<TextRules> rules);

  /// Describes the segments to the device. `sampled` are those of the step before, on the device.
  void upload(std::span<const Segment> segments, const SampledToken* sampled);

  const SamplingParams* sampling = nullptr;
  bool samples = false;  ///< Whether its outputs have those, rather than being hidden states.

 private:
  /// Arrays that are gathered on the host, and go to the device in one copy.
  struct StagingBuffer {
    Buffer memory;
    std::vector<std::byte> host;

    /// Returns where the array will be on the device.
    template <class T>
    const T* add(std::span<const T> array);
  };

  void send(StagingBuffer& staging);
  /// Adds the span of a segment whose rows come next.
  void add_span(const Segment& segment, int index);
  /// Adds what a segment reads of one block table, and returns where entry 0 would be.
  const int32_t* add_table(const Segment& segment, int table);
  /// Sends page tables, adjustments and masks, which the other arrays point to.
  void upload_tables(std::span<const Segment> segments);
  void add_texts(std::span<const Segment> segments, const TextRules& rules);
  /// Adds the rope places of a segment whose rows come next.
  void add_rope_places(const Segment& segment);
  /// Sends the features of images' tokens, and puts their stand-ins among the ids.
  void upload_images(std::span<const Segment> segments);
  void add_adapters(std::span<const Segment> segments);

  dev::Device& device_;
  Capacity capacity_;
  PageLayout layout_;
  size_t mask_words_;
  std::optional<TextRules> text_rules_;
  StagingBuffer arrays_;
  StagingBuffer tables_;  // Grows, and so moves, as steps need.
  std::vector<int32_t> ids_;
  std::vector<int32_t> table_;
  std::vector<TokenPosition> places_;
  std::vector<TokenPosition> copy_places_;
  std::vector<QueryTile> tiles_;
  std::vector<SequenceSpan> spans_;
  std::vector<int32_t> output_rows_;
  std::vector<SamplingParams> sampling_;
  std::vector<RopePlace> rope_places_;
  std::vector<ImageRun> image_runs_;
  Buffer features_;  // A row for each of the capacity's tokens, once an image has come.
};

}  // namespace tare
