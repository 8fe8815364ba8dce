// Runs a graph on a device, a step at a time.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <tuple>

#include "compiler/executable.h"
#include "llm/ops/token_graph.h"
#include "llm/runtime/step.h"

namespace tare {

/// The bytes that steps of a plan take on its device, besides weights, pages and states.
int64_t workspace_bytes(const dev::Device& device, const Plan& plan, const Capacity& capacity);

/// One thread at a time may use a runner.
class Runner {
 public:
  /// Plans the graph and packs its weights. Throws first if they would not fit the device. The
  /// graph ends in logits or hidden states, after keep_outputs or pool. `device` must outlive the
  /// runner.
  Runner(dev::Device& device, const TokenGraph& graph, const LoadOptions& options,
         const KvOptions& kv = {});

  /// Loads a cheaper version of the same graph for `draft`. Call it before `reserve`.
  void load_draft(const TokenGraph& graph, const LoadOptions& options);
  [[nodiscard]] int64_t draft_bytes() const { return draft_ ? draft_->weights().bytes() : 0; }

  [[nodiscard]] const LoadedWeights& weights() const { return model_.weights(); }
  [[nodiscard]] KvStore& kv() { return kv_; }
  /// The bytes that `reserve` takes besides those of the pages and states.
  [[nodiscard]] int64_t workspace_bytes(const Capacity& capacity) const;
  [[nodiscard]] int vocabulary() const { return model_.plan().nodes.back().width; }
  /// How many tokens of prompt suit a step.
  [[nodiscard]] int piece_rows() const { return model_.plan().piece_rows(); }

  /// Takes the memory for steps. Call it once, before the first. On the CPU, memory is committed
  /// as it is first used, so low page numbers should be handed out first.
  void reserve(const Capacity& capacity);

  /// Runs the tokens, stores their keys and values, and samples one for each output, in the order
  /// of the segments. Those that are not prompts come first. The caller has checked the token ids.
  /// The results last until the next step.
  std::span<const SampledToken> step(std::span<const Segment> segments);

  /// The two halves of a step. `collect` waits for the earliest step that it has not returned yet.
  void launch(std::span<const Segment> segments) { launch(model_, segments); }
  std::span<const SampledToken> collect();
  /// Whether a second step may be launched before the first is collected.
  [[nodiscard]] bool runs_ahead() const { return device_.is_gpu(); }

  /// A step of the draft graph, in which every token is an output. It uses the same pages, so a
  /// `step` must run over these positions before any later one reads them.
  std::span<const SampledToken> draft(std::span<const Segment> segments);

  /// Copies out the last step's logits or hidden states: a row for each output from number `first`
  /// on.
  void read_outputs(int first, std::span<float> into);

 private:
  struct Launched {
    std::vector<SampledToken> sampled;
    std::function<void()> wait = {};  ///< Until they are there.
  };

  void launch(Executable& executable, std::span<const Segment> segments);
  void launch_kernels(Executable& executable);

  dev::Device& device_;
  KvStore kv_;
  std::optional<TextRules> text_rules_;
  Executable model_;
  std::optional<Executable> draft_;
  Buffer sampled_;
  std::deque<Launched> in_flight_;
  Launched collected_;
  std::unique_ptr<Step> step_;
  /// Steps of pure decoding recur. The second of each kind is recorded, and later ones replay it.
  std::map<std::tuple<const Executable*, Extent, int, bool, bool>, std::function<void()>>
      recordings_;
};

}  // namespace tare
