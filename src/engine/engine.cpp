#include "tare/engine.h"

#include <utility>

#include "engine/loaded_model.h"
#include "engine/loop.h"
#include "engine/prefix/host.h"
#include "engine/source.h"

namespace tare {

struct Engine::State {
  State(const ModelSource& source, const Model& opened, const EngineOptions& options)
      : digest(opened, source),
        model(opened, options),
        prefixes(digest, model, loop),
        loop(model, model.loop_options()) {}

  ModelDigest digest;
  LoadedModel model;
  PrefixHost prefixes;
  Loop loop;
};

Engine::Engine(const ModelSource& model, const EngineOptions& options)
    : state_(std::make_unique<State>(model, open_source(model, options.base, options.dtype),
                                     options)) {}

Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return state_->model.info(); }

EngineStats Engine::stats() const { return state_->loop.stats(); }

Generation Engine::submit(Request request) { return state_->loop.submit(std::move(request)); }

std::vector<Generation> Engine::submit_all(std::vector<Request> requests) {
  return state_->loop.submit_all(std::move(requests));
}

Output Engine::generate(Request request) {
  if (request.masked || request.open_prompt) {
    throw Error("a masked request or an open prompt waits for its caller: submit it instead");
  }
  return submit(std::move(request)).wait();
}

void Engine::logits(std::span<const Token> tokens, std::span<float> into, KvProfile kv_floor) {
  state_->loop.logits(tokens, into, kv_floor);
}

PrefixHost& Engine::prefix_host() { return state_->prefixes; }

}  // namespace tare
