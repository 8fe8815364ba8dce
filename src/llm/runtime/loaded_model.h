// A model on a device, with a KV pool that fits there.
#pragma once

#include <memory>
#include <span>

#include "llm/engine/loop.h"
#include "llm/models/model.h"
#include "llm/runtime/runner.h"
#include "llm/vision/tower.h"
#include "tare/engine.h"

namespace tare {

class LoadedModel : public Stepper {
 public:
  LoadedModel(const Model& model, const EngineOptions& given);

  [[nodiscard]] const EngineInfo& info() const { return info_; }
  [[nodiscard]] const LoopOptions& loop_options() const { return loop_options_; }

  std::span<const SampledToken> step(std::span<const Segment> segments) override {
    return runner_->step(segments);
  }
  void launch(std::span<const Segment> segments) override { runner_->launch(segments); }
  std::span<const SampledToken> collect() override { return runner_->collect(); }
  std::span<const SampledToken> draft(std::span<const Segment> segments) override {
    return runner_->draft(segments);
  }
  void read_outputs(int first, std::span<float> into) override {
    runner_->read_outputs(first, into);
  }
  std::vector<float> encode(const Image& image) override;

  // For the engine's thread.
  [[nodiscard]] dev::Device& device() { return *device_; }
  [[nodiscard]] const KvStore& kv() { return runner_->kv(); }

 private:
  std::unique_ptr<dev::Device> device_;
  std::unique_ptr<Runner> runner_;
  Weights weights_;
  std::unique_ptr<Tower> tower_;  ///< Loaded for the first image.
  EngineInfo info_;
  LoopOptions loop_options_;
};

}  // namespace tare
