// A model whose matrices are divided among ranks. Rank 0 has the loop, and tells the others each
// step; they need no scheduler, since a step names its own KV pages.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "core/ending.h"
#include "llm/parallel/exchange.h"
#include "llm/runtime/loaded_model.h"

namespace tare {

class ParallelModel final : public Stepper {
 public:
  /// All ranks construct theirs together.
  ParallelModel(Model model, const EngineOptions& options);

  /// Its bytes are this rank's.
  [[nodiscard]] const EngineInfo& info() const { return info_; }
  /// What every rank has room for.
  [[nodiscard]] const LoopOptions& loop_options() const { return loop_options_; }

  // For rank 0.
  std::span<const SampledToken> step(std::span<const Segment> segments) override {
    return lead(Order::kStep, segments);
  }
  std::span<const SampledToken> draft(std::span<const Segment> segments) override {
    return lead(Order::kDraft, segments);
  }
  void read_outputs(int first, std::span<float> into) override { own_->read_outputs(first, into); }

  /// For the others.
  void follow();

 private:
  enum class Order : int32_t { kWait, kStep, kDraft, kStop };

  template <class T>
  std::vector<T> of_all_ranks(const T& own);
  /// The ranks of a machine take its GPUs in turn, and those on one GPU share its memory equally.
  void choose_gpu(DeviceOptions& device);
  void load(Model model, EngineOptions options);
  void settle_limits();
  void connect(const EngineOptions& options);
  /// Has all ranks take a step of the model, or of its draft graph.
  std::span<const SampledToken> lead(Order order, std::span<const Segment> segments);
  std::span<const SampledToken> obey(Order order, std::span<const Segment> segments) {
    return order == Order::kDraft ? own_->draft(segments) : own_->step(segments);
  }
  void announce(Order order, std::span<const Segment> segments);
  /// Makes `words_` rank 0's.
  void broadcast();
  void keep_in_touch(comm::Seconds interval, const std::stop_token& stop);
  /// Tells the other ranks to stop, after the step in progress.
  void dismiss();

  comm::Communicator control_;
  std::optional<comm::Communicator> on_gpu_;
  Exchange exchange_;
  std::optional<LoadedModel> own_;
  int gpu_ = -1;
  EngineInfo info_;
  LoopOptions loop_options_;
  std::vector<int32_t> words_;

  std::mutex mutex_;  // Rank 0's two threads take turns with the ranks.
  bool has_failed_ = false;
  bool is_dismissed_ = false;
  std::jthread heart_;
  std::optional<AtCleanExit> dismissal_;  ///< On rank 0. It is destroyed first.
};

}  // namespace tare
