// The engine's thread: read the messages, plan a step, run it, deliver the tokens.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <unordered_map>
#include <vector>

#include "llm/engine/admission.h"
#include "llm/engine/inbox.h"
#include "llm/runtime/stepper.h"
#include "llm/scheduler/pacer.h"
#include "llm/scheduler/scheduler.h"
#include "llm/speculation/drafter.h"
#include "llm/vision/image_store.h"
#include "tare/engine.h"

namespace tare {

struct LoopOptions {
  Terms terms;
  PoolOptions pool;  ///< Enough pages for a full context.
  StepLimits step;
  Draft draft = Draft::kNone;
  bool runs_ahead = false;  ///< As in Runner.
};

/// The public methods are those of Engine.
class Loop {
 public:
  /// `stepper` must outlive the loop.
  Loop(Stepper& stepper, const LoopOptions& options);
  ~Loop();

  std::vector<Generation> submit_all(std::vector<Request> requests);
  Generation submit(Request request, std::unique_ptr<Tap> tap = nullptr);
  void logits(std::span<const Token> tokens, std::span<float> into,
              KvProfile kv_floor = KvProfile::kLossless, const std::function<void()>& on_wait = {},
              const std::string& lora = {}, std::vector<Image> images = {});
  void embed(std::vector<Request> texts, std::span<float> into,
             const std::function<void()>& on_wait = {});
  [[nodiscard]] EngineStats stats() const;
  /// Tasks run in order. Throws if the engine has stopped.
  std::future<void> send(Task task);

 private:
  Job make_job(Request request, std::span<float> logits = {});
  std::vector<Generation> enqueue(std::vector<Job> jobs);

  void run();
  /// Returns false once the inbox is closed.
  bool read_messages();
  /// Gives the chunks' images their features. Returns false if a sequence has failed instead.
  bool encode_images(std::span<const Chunk> chunks);
  /// Runs a step, and then for as long as it can the same sequences' next ones.
  void run_steps(std::span<Chunk> chunks);
  void launch(std::span<const Chunk> chunks);
  /// Launches the next step before the running one's tokens are known, if nothing needs them.
  void launch_ahead(std::span<Chunk> chunks);
  /// Takes the sampled tokens of the earliest step in flight. A chunk loses its sequence if that
  /// finishes.
  void collect(std::span<Chunk> chunks);
  void wait_for_work();
  /// Takes what Sequence::finish does.
  void finish_all(const auto& outcome);
  /// Publishes the statistics, and only then the pending output, so that a reader never sees stale
  /// figures.
  void report();

  Stepper& stepper_;
  const std::shared_ptr<const Terms> terms_;
  const bool runs_ahead_;
  const std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  ImageStore images_;

  // Only the engine's thread uses these.
  PagePool pool_;
  Scheduler scheduler_;
  Pacer pacer_;
  Drafter drafter_;
  std::unordered_map<uint64_t, Job> jobs_;
  Loans loans_;
  std::vector<Job*> touched_;  ///< Those that may have pending output, each once.
  std::vector<Segment> segments_;
  std::vector<SamplingParams> sampling_;
  std::vector<Token> fed_tokens_;
  int in_flight_ = 0;  ///< Steps that have been launched, and not collected.
  Inbox::Clock::time_point step_start_;
  EngineStats totals_;
  Inbox::Clock::time_point last_step_;

  mutable std::mutex mutex_;  ///< Guards the next two.
  EngineStats stats_;
  int unfinished_ = 0;

  std::thread thread_;
};

}  // namespace tare
