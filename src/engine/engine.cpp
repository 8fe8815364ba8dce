#include "tare/engine.h"

#include <utility>

#include "engine/loaded_model.h"
#include "engine/loop.h"
#include "engine/source.h"

namespace tare {

struct Engine::State {
  State(const Model& source, const EngineOptions& options)
      : model(source, options), loop(model, model.loop_options()) {}

  LoadedModel model;
  Loop loop;
};

Engine::Engine(const ModelSource& model, const EngineOptions& options)
    : state_(std::make_unique<State>(open_source(model, options.base), options)) {}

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

void Engine::logits(std::span<const Token> tokens, std::span<float> into) {
  state_->loop.logits(tokens, into);
}

}  // namespace tare
