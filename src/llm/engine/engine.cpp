#include "tare/engine.h"

#include <optional>
#include <tuple>
#include <utility>

#include "core/ending.h"
#include "llm/engine/loop.h"
#include "llm/parallel/parallel_model.h"
#include "llm/prefix/host.h"
#include "llm/runtime/loaded_model.h"
#include "llm/runtime/source.h"

namespace tare {

struct Engine::State {
  State(const ModelSource& source, const Model& opened, const EngineOptions& options)
      : digest(opened, source) {
    if (!options.ranks) {
      whole.emplace(opened, options);
      loop.emplace(*whole, whole->loop_options());
      if (!opened.pools()) prefixes.emplace(digest, opened.graph, *whole, *loop);
    } else if (options.ranks->traits().rank == 0) {
      divided.emplace(opened, options);
      loop.emplace(*divided, divided->loop_options());
    } else {
      throw Error("only rank 0 makes an engine; the other ranks call follow");
    }
  }

  Loop& own_loop() {
    process.require_current("the model");
    return *loop;  // NOLINT(bugprone-unchecked-optional-access): the constructor made it
  }

  Process process;
  ModelDigest digest;
  std::optional<LoadedModel> whole;
  std::optional<ParallelModel> divided;
  std::optional<PrefixHost> prefixes;
  std::optional<Loop> loop;
};

Engine::Engine(const ModelSource& model, const EngineOptions& options)
    : state_(std::make_unique<State>(model, open_source(model, options), options)) {}

Engine::Engine(Engine&&) noexcept = default;

Engine& Engine::operator=(Engine&& other) noexcept {
  Engine replaced(std::move(other));
  std::swap(state_, replaced.state_);
  return *this;
}

Engine::~Engine() {
  if (state_ && !state_->process.is_current()) std::ignore = state_.release();
}

const EngineInfo& Engine::info() const {
  return state_->whole ? state_->whole->info() : state_->divided->info();
}

EngineStats Engine::stats() const { return state_->own_loop().stats(); }

Generation Engine::submit(Request request) { return state_->own_loop().submit(std::move(request)); }

std::vector<Generation> Engine::submit_all(std::vector<Request> requests) {
  return state_->own_loop().submit_all(std::move(requests));
}

Output Engine::generate(Request request) {
  if (request.masked || request.open_prompt) {
    throw Error("a masked request or an open prompt waits for its caller: submit it instead");
  }
  return submit(std::move(request)).wait();
}

void Engine::logits(std::span<const Token> tokens, std::span<float> into, KvProfile kv_floor,
                    const std::function<void()>& on_wait, const std::string& lora,
                    std::vector<Image> images) {
  state_->own_loop().logits(tokens, into, kv_floor, on_wait, lora, std::move(images));
}

void Engine::embed(std::vector<Request> texts, std::span<float> into,
                   const std::function<void()>& on_wait) {
  state_->own_loop().embed(std::move(texts), into, on_wait);
}

PrefixHost& Engine::prefix_host() {
  state_->process.require_current("the model");
  if (info().embedding_width > 0) throw Error("a model that embeds or reranks keeps no prefixes");
  if (!state_->prefixes) throw Error("prefixes cannot be saved, loaded or sent across ranks");
  return *state_->prefixes;
}

}  // namespace tare
