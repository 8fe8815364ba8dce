#include "llm/engine/loop.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <string>
#include <utility>

#include "core/error.h"
#include "device/quota.h"
#include "llm/engine/channel.h"

namespace tare {
namespace {

/// How long nothing may run for want of pages before those who wait for their callers lose theirs.
/// A mask usually comes within a millisecond, and computing pages again is far slower.
constexpr std::chrono::milliseconds kIdleTimeout(100);
/// How long less urgent requests stand back for one that waits for its mask.
constexpr std::chrono::milliseconds kMaskTimeout(20);
constexpr std::chrono::milliseconds kWatchPeriod(50);
/// A plan takes longer behind a longer queue.
constexpr size_t kTextsAtOnce = 1024;

/// Counts down from the top, far from the numbers that callers choose.
uint64_t unused_group() {
  static std::atomic<uint64_t> last = 0;
  return --last;
}

/// Whatever ended a step, it is not the fault of the requests that hear of it.
Error stopped_by(const std::string& failure) {
  return Error("the engine has stopped: " + failure, ErrorKind::kDevice);
}

}  // namespace

Loop::Loop(Stepper& stepper, const LoopOptions& options)
    : stepper_(stepper),
      terms_(std::make_shared<const Terms>(options.terms)),
      runs_ahead_(options.runs_ahead),
      images_(options.pool.cached_pages > 0),
      pool_(options.pool),
      scheduler_(pool_, options.step),
      drafter_(options.draft, stepper, pool_),
      totals_{.total_pages = ceil_div(pool_.total(), pool_.layout().tables())},
      stats_(totals_),
      thread_([this] { run(); }) {}

Loop::~Loop() {
  inbox_->close();
  thread_.join();
}

std::vector<Generation> Loop::submit_all(std::vector<Request> requests) {
  std::vector<Job> jobs;
  jobs.reserve(requests.size());
  const uint64_t group = unused_group();
  for (Request& request : requests) {
    if (request.group == 0) request.group = group;
    jobs.push_back(make_job(std::move(request)));
  }
  return enqueue(std::move(jobs));
}

Generation Loop::submit(Request request, std::unique_ptr<Tap> tap) {
  std::vector<Job> one;
  one.push_back(make_job(std::move(request)));
  one.back().sequence->set_tap(std::move(tap));
  return std::move(enqueue(std::move(one)).front());
}

void Loop::logits(std::span<const Token> tokens, std::span<float> into, KvProfile kv_floor,
                  const std::function<void()>& on_wait, const std::string& lora,
                  std::vector<Image> images) {
  if (terms_->embedding_width > 0) fail("a model that embeds or reranks has no logits");
  const size_t rows = std::max<size_t>(into.size() / terms_->vocabulary, 1);
  if (into.size() != std::min(rows, tokens.size()) * terms_->vocabulary) {
    fail("the logits are {} x {} floats, but there is room for {}", tokens.size(),
         terms_->vocabulary, into.size());
  }
  std::vector<Job> one;
  one.push_back(make_job({.prompt = {tokens.begin(), tokens.end()},
                          .max_tokens = 0,
                          .kv_floor = kv_floor,
                          .lora = lora,
                          .images = std::move(images)},
                         into));
  Generation generation = std::move(enqueue(std::move(one)).front());
  try {
    while (on_wait && !generation.next(kWatchPeriod)) on_wait();
  } catch (...) {
    generation.cancel();
    generation.wait();  // Until then, a step may write to `into`.
    throw;
  }
  if (generation.wait().finish_reason == FinishReason::kCancelled) {
    fail(ErrorKind::kSystem, "the engine was destroyed before it had computed the logits");
  }
}

void Loop::embed(std::vector<Request> texts, std::span<float> into,
                 const std::function<void()>& on_wait) {
  const size_t width = terms_->embedding_width;
  if (width == 0) fail("the model was loaded to generate; load it with the task embed");
  if (into.size() != texts.size() * width) {
    fail("the embeddings are {} x {} floats, but there is room for {}", texts.size(), width,
         into.size());
  }
  const uint64_t group = unused_group();
  size_t index = 0;
  try {
    for (size_t first = 0; first < texts.size(); first += kTextsAtOnce) {
      std::vector<Job> jobs;
      for (index = first; index < std::min(first + kTextsAtOnce, texts.size()); ++index) {
        if (texts[index].group == 0) texts[index].group = group;
        jobs.push_back(make_job(std::move(texts[index])));
      }
      index = first;
      for (Generation& generation : enqueue(std::move(jobs))) {
        std::optional<Output> output;
        while (!(output = generation.next(kWatchPeriod))) {
          if (on_wait) on_wait();
        }
        if (output->finish_reason == FinishReason::kFailed)
          throw Error(output->error, output->error_kind);
        if (output->embedding.empty()) fail(ErrorKind::kSystem, "the engine was destroyed");
        std::ranges::copy(output->embedding, &into[width * index++]);
        if (on_wait) on_wait();
      }
    }
  } catch (const Error& error) {
    fail(error.kind(), "text {}: {}", index, error.what());
  }
}

EngineStats Loop::stats() const {
  const std::scoped_lock lock(mutex_);
  EngineStats stats = stats_;
  stats.queued = unfinished_ - stats.running;
  return stats;
}

std::future<void> Loop::send(Task task) {
  std::future<void> done = task.get_future();
  if (!inbox_->post(std::move(task))) throw stopped_by(stats().failure);
  return done;
}

Job Loop::make_job(Request request, std::span<float> logits) {
  const size_t rows = logits.size() / terms_->vocabulary;
  admit(request, *terms_, static_cast<int>(rows));
  if (request.group == 0) request.group = unused_group();
  auto channel = std::make_shared<Channel>(request, terms_, inbox_);
  const int first_logit = rows > 0 ? static_cast<int>(request.prompt.size() - rows) : 0;
  const int adapter = terms_->adapter_named(request.lora);
  std::vector<PlacedImage> images;
  if (terms_->vision) images = images_.place(request, *terms_->vision);
  auto sequence = std::make_unique<Sequence>(
      channel->id(), std::move(request), terms_->context,
      Sequence::Setting{logits, first_logit, adapter, terms_->embedding_width}, terms_->defaults);
  sequence->set_images(std::move(images));
  return {std::move(sequence), std::move(channel)};
}

std::vector<Generation> Loop::enqueue(std::vector<Job> jobs) {
  std::vector<Generation> generations;
  generations.reserve(jobs.size());
  for (const Job& job : jobs) generations.emplace_back(job.channel);

  const std::scoped_lock lock(mutex_);
  if (!inbox_->post(std::move(jobs))) throw stopped_by(stats_.failure);
  unfinished_ += static_cast<int>(generations.size());
  return generations;
}

void Loop::run() {
  try {
    while (read_messages()) {
      const auto chunks =
          scheduler_.plan({pacer_.allowance(), Inbox::Clock::now() < last_step_ + kMaskTimeout});
      if (chunks.empty()) {
        wait_for_work();
      } else if (encode_images(chunks)) {
        run_steps(chunks);
      }
    }
    finish_all(FinishReason::kCancelled);
  } catch (const std::exception& error) {
    totals_.failure = error.what();
    {
      const std::scoped_lock lock(mutex_);
      stats_.failure = totals_.failure;
      inbox_->close();
    }
    touched_.clear();
    read_messages();
    finish_all(stopped_by(totals_.failure));
  }
}

bool Loop::read_messages() {
  Messages messages = inbox_->take();
  for (Job& posted : messages.jobs) {
    const uint64_t id = posted.sequence->id();
    Job& job = jobs_[id] = std::move(posted);
    scheduler_.add(*job.sequence);
    if (job.sequence->finished()) touched_.push_back(&job);
  }
  for (const Change& change : messages.changes) {
    const auto found = jobs_.find(change.id);
    if (found == jobs_.end() || found->second.sequence->finished()) continue;
    Job& job = found->second;
    change.apply(*job.sequence);
    if (job.sequence->finished()) touched_.push_back(&job);
  }
  if (!touched_.empty()) report();  // A task may need the pages of one that was just cancelled.
  for (Task& task : messages.tasks) task(pool_, loans_);
  if (!messages.tasks.empty()) report();
  return !messages.closed;
}

bool Loop::encode_images(std::span<const Chunk> chunks) {
  for (const auto& [sequence, tokens] : chunks) {
    try {
      for (const PlacedImage& image : sequence->images_in(static_cast<int>(tokens.size()))) {
        if (image.features->empty()) *image.features = stepper_.encode(*image.pixels);
      }
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kDevice) throw;
      sequence->finish(
          Error(fmt::format("the vision tower: {}", error.what()), ErrorKind::kSystem));
      touched_.push_back(&jobs_.at(sequence->id()));
      report();
      return false;
    }
  }
  return true;
}

void Loop::run_steps(std::span<Chunk> chunks) try {
  const std::span<Chunk> urgent = chunks.first(chunks.size() - scheduler_.background_chunks());
  drafter_.extend(urgent, scheduler_.spare_rows());
  pacer_.begin(urgent, chunks.subspan(urgent.size()));
  launch(chunks);
  while (in_flight_ > 0) {
    if (runs_ahead_ && !scheduler_.has_background()) launch_ahead(chunks);
    collect(chunks);
  }
} catch (const OutOfMemory& error) {
  // The device can go on, but these sequences' pages and states are half written.
  for (; in_flight_ > 0; --in_flight_) stepper_.collect();
  touched_.clear();
  for (const Chunk& chunk : chunks) {
    if (chunk.sequence == nullptr) continue;
    chunk.sequence->finish(error);
    touched_.push_back(&jobs_.at(chunk.sequence->id()));
  }
  report();
}

void Loop::launch(std::span<const Chunk> chunks) {
  sampling_.clear();
  for (const auto& [sequence, tokens] : chunks) {
    sequence->add_draws(static_cast<int>(tokens.size()), sampling_);
  }
  segments_.clear();
  size_t first = 0;
  for (const auto& [sequence, tokens] : chunks) {
    const auto count = static_cast<int>(tokens.size());
    Segment& segment = segments_.emplace_back(sequence->segment(tokens, sequence->computed()));
    segment.sampling = std::span(sampling_).subspan(first, sequence->draw_count(count));
    segment.state = sequence->state_for(count, pool_);
    first += segment.sampling.size();
  }
  step_start_ = Inbox::Clock::now();
  stepper_.launch(segments_);
  ++in_flight_;
}

void Loop::launch_ahead(std::span<Chunk> chunks) {
  const auto only_decodes = [](const Chunk& chunk) {
    return chunk.sequence != nullptr && chunk.tokens.size() == 1 && chunk.sequence->is_decoding();
  };
  const auto prepares = [&](const Chunk& chunk) { return chunk.sequence->prepare_ahead(pool_); };
  if (!std::ranges::all_of(chunks, only_decodes) || inbox_->has_messages() ||
      drafter_.wants_to_draft(chunks, scheduler_.spare_rows()) ||
      !std::ranges::all_of(chunks, prepares)) {
    return;
  }
  fed_tokens_.resize(chunks.size());
  for (size_t i = 0; i < chunks.size(); ++i) {
    fed_tokens_[i] = ~static_cast<Token>(i);
    segments_[i] = chunks[i].sequence->run_ahead(fed_tokens_[i], sampling_[i], pool_);
  }
  stepper_.launch(segments_);
  ++in_flight_;
}

void Loop::collect(std::span<Chunk> chunks) {
  --in_flight_;
  const std::span<const SampledToken> sampled = stepper_.collect();
  last_step_ = Inbox::Clock::now();
  size_t first = 0;
  for (auto& [sequence, tokens] : chunks) {
    if (sequence == nullptr) {
      ++first;  // Its token came after its end.
      continue;
    }
    const auto count = static_cast<int>(tokens.size());
    const auto own =
        sequence->pools() ? sampled : sampled.subspan(first, sequence->draw_count(count));
    const auto outputs = sequence->outputs_for(count);
    if (!outputs.empty()) stepper_.read_outputs(static_cast<int>(first), outputs);
    sequence->advance(count, own, pool_, totals_);
    touched_.push_back(&jobs_.at(sequence->id()));
    first += sequence->pools() ? 1 : own.size();
  }
  const auto start = std::exchange(step_start_, last_step_);
  const double seconds = std::chrono::duration<double>(last_step_ - start).count();
  pacer_.observe(seconds);
  drafter_.observe(scheduler_.background_chunks() == 0 ? std::optional(seconds) : std::nullopt);
  for (Chunk& chunk : chunks) {
    if (chunk.sequence != nullptr && chunk.sequence->finished()) chunk.sequence = nullptr;
  }
  if (!touched_.empty()) ++totals_.steps;
  report();
}

void Loop::wait_for_work() {
  report();
  if (scheduler_.awaits_mask()) {
    inbox_->wait(last_step_ + kMaskTimeout);
  } else if (!scheduler_.short_of_pages()) {
    inbox_->wait(std::nullopt);
  } else if (Inbox::Clock::now() < last_step_ + kIdleTimeout) {
    inbox_->wait(last_step_ + kIdleTimeout);
  } else if (!loans_.empty()) {
    pool_.release(loans_.back()->list);
    loans_.back()->recalled = true;
    loans_.pop_back();
  } else {
    scheduler_.preempt_idle();
  }
}

void Loop::finish_all(const auto& outcome) {
  for (auto& [id, job] : jobs_) {
    job.sequence->finish(outcome);
    touched_.push_back(&job);
  }
  report();
}

void Loop::report() {
  int finished = 0;
  for (const Job* job : touched_) {
    if (!job->sequence->finished()) continue;
    drafter_.forget(*job->sequence);
    ++finished;
  }
  if (finished > 0) scheduler_.remove_finished();
  totals_.running = scheduler_.running();
  totals_.preemptions = scheduler_.preemptions();
  // To callers, a page is that of all layers.
  totals_.used_pages = ceil_div(pool_.used(), pool_.layout().tables());
  totals_.cached_pages = pool_.cached() / pool_.layout().tables();
  {
    const std::scoped_lock lock(mutex_);
    stats_ = totals_;
    unfinished_ -= finished;
  }
  for (const Job* job : touched_) {
    job->channel->deliver(job->sequence->pending());
    if (job->sequence->finished()) jobs_.erase(job->sequence->id());
  }
  touched_.clear();
}

}  // namespace tare
