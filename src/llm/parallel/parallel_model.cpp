#include "llm/parallel/parallel_model.h"

#include <algorithm>
#include <array>
#include <exception>
#include <utility>

#include "core/error.h"
#include "core/hash.h"
#include "core/machine.h"
#include "device/gpu.h"
#include "llm/parallel/shard.h"
#include "llm/runtime/source.h"
#include "tare/parallel.h"

namespace tare {
namespace {

/// An announcement is its length, its order, and the segments. Most fit the first message.
constexpr int64_t kFirstWords = 256;

/// Refuses, alike on every rank, what the ranks cannot do together.
std::shared_ptr<comm::Transport> checked_ranks(const EngineOptions& options) {
  if (!options.ranks || options.ranks->traits().device != Device::kCpu) {
    fail("the option ranks needs a transport on the host, such as MPI's");
  }
  if (options.kv == KvFormat::kPq) fail("kv pq does not work across ranks; use int4");
  return options.ranks;
}

/// Tells models apart by their shapes, their vectors and a row of each matrix.
uint64_t fingerprint_of(const Graph& graph) {
  Hasher hasher;
  const auto add_first_row = [&](const TensorSource& matrix) {
    std::vector<std::byte> row(matrix.bytes() / matrix.shape[0]);
    matrix.read(0, row);
    hasher.add(row);
  };
  for (const Node& node : graph.nodes()) {
    hasher.add(std::as_bytes(std::span(node.results[0].shape)));
    hasher.add(std::as_bytes(std::span(node.vector)));
    if (!node.matrix) continue;
    add_first_row(*node.matrix);
    for (const LowRankUpdate& update : node.matrix->updates) add_first_row(*update.up);
  }
  return hasher.digest();
}

}  // namespace

ParallelModel::ParallelModel(Model model, const EngineOptions& options)
    : control_(checked_ranks(options),
               {.timeout = comm::Seconds(options.rank_timeout), .name = "model"}),
      exchange_(control_.rank(), control_.size()) {
  load(std::move(model), options);
  settle_limits();
  connect(options);
  if (control_.rank() == 0) {
    const comm::Seconds interval(std::min(1.0, options.rank_timeout / 4));
    heart_ = std::jthread(
        [this, interval](const std::stop_token& stop) { keep_in_touch(interval, stop); });
    // MPI_Finalize would wait for ranks that still follow a model which is never destroyed.
    dismissal_.emplace([this] { dismiss(); });
  }
}

void ParallelModel::dismiss() {
  heart_ = {};
  const std::scoped_lock lock(mutex_);
  is_dismissed_ = true;
  try {
    if (!has_failed_) announce(Order::kStop, {});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): they have gone already
  }
}

template <class T>
std::vector<T> ParallelModel::of_all_ranks(const T& own) {
  std::vector<T> all(control_.size(), own);
  const comm::Values bytes{all.data(), DType::kU8, std::ssize(all) * int64_t{sizeof own}};
  control_.all_gather(bytes.slice(control_.rank() * sizeof own, sizeof own), bytes,
                      {"none", comm::Recipe::kOneShot});
  return all;
}

void ParallelModel::choose_gpu(DeviceOptions& device) {
  const std::vector<uint64_t> machines = of_all_ranks(identity_of_machine());
  const auto local_rank = static_cast<int>(
      std::ranges::count(std::span(machines).first(control_.rank()), machines[control_.rank()]));
  // A rank that has no GPU to use takes part all the same, and hears why when it loads the model.
  uint64_t gpu = 0;
  std::unique_ptr<dev::Device> opened;
  try {
    if (device.device != Device::kCpu) {
      if (device.gpu < 0) device.gpu = local_rank % gpu_count();
      const DeviceOptions all_of_it{.device = Device::kCuda,
                                    .threads = 1,
                                    .deterministic = device.deterministic,
                                    .gpu = device.gpu};
      opened = dev::open(all_of_it).device;
      gpu = std::hash<std::string>()(find_gpu(device.gpu).uuid);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  // Each measures the free memory after all have opened their GPU, and before any takes some.
  const int64_t sharers = std::ranges::count(of_all_ranks(gpu), gpu);
  if (opened && sharers > 1) {
    const int64_t share = std::max<int64_t>(opened->available_bytes() / sharers, 1);
    device.gpu_memory = device.gpu_memory == 0 ? share : std::min(device.gpu_memory, share);
  }
  of_all_ranks(gpu);
  gpu_ = device.gpu;
}

void ParallelModel::load(Model model, EngineOptions options) {
  const std::vector<uint64_t> models =
      of_all_ranks(fingerprint_of(model.graph) + static_cast<int>(options.kv));
  for (size_t rank = 0; rank < models.size(); ++rank) {
    if (models[rank] != models[0]) fail("rank {} has another model or KV format than rank 0", rank);
  }
  const int drafts = options.draft == Draft::kSelf ? 1 : 0;
  if (std::ranges::count(of_all_ranks(drafts), drafts) != control_.size()) {
    fail("draft self must be asked of all ranks, or of none");
  }
  // Ranks on the same cores must not each take them all.
  const uint64_t cores = identity_of_cores();
  const int sharers = std::ranges::count(of_all_ranks(cores), cores);
  if (options.device.threads == 0)
    options.device.threads = std::max(available_cores() / sharers, 1);
  choose_gpu(options.device);

  std::exception_ptr failure;
  std::array<char, 400> why{};
  try {
    Shard shard = shard_graph(model.graph, exchange_);
    model.graph = std::move(shard.graph);
    if (shard.replicated > 0.01) {
      model.notes.push_back(
          fmt::format("{:.0f}% of the weights do not divide among {} ranks, so each holds them",
                      100 * shard.replicated, control_.size()));
    }
    own_.emplace(model, options);
  } catch (const std::exception& error) {
    failure = std::current_exception();
    fmt::format_to_n(why.data(), why.size() - 1, "rank {}: {}", control_.rank(), error.what());
  }
  const auto reasons = of_all_ranks(why);
  if (failure) std::rethrow_exception(failure);
  for (const auto& reason : reasons) {
    if (reason[0] != 0) throw Error(reason.data());
  }
  info_ = own_->info();
  info_.device_description += fmt::format(", on each of {} ranks", control_.size());
  loop_options_ = own_->loop_options();
  loop_options_.runs_ahead = false;  // Only rank 0 knows the sampled tokens.
}

void ParallelModel::settle_limits() {
  const auto [terms, pool, step] =
      std::tie(loop_options_.terms, loop_options_.pool, loop_options_.step);
  if (std::ranges::count(of_all_ranks(pool.layout), pool.layout) != control_.size()) {
    fail("the ranks lay out their KV pages differently: give them the same options");
  }
  const int own_context = terms.context;
  for (int* limit : {&terms.context, &pool.pages, &pool.cached_pages, &pool.sequence_slots,
                     &pool.spare_copies, &pool.states.sequence_slots, &pool.states.snapshots,
                     &step.sequences, &step.budget.tokens, &step.budget.scores}) {
    *limit = std::ranges::min(of_all_ranks(*limit));
  }
  info_.context = terms.context;
  if (terms.context < own_context) {
    info_.notes.push_back(fmt::format("another rank has room for a context of {}", terms.context));
  }
}

void ParallelModel::connect(const EngineOptions& options) {
  const std::vector<Device> devices = of_all_ranks(info_.device);
  if (std::ranges::count(devices, info_.device) != control_.size()) {
    fail("some ranks have a GPU and some have none; choose with the option device");
  }
  if (info_.device == Device::kCpu) return exchange_.connect(control_);
  const SelectedGpu selected(gpu_);
  // Two groups can share the host's transport here, because they never run at once.
  std::shared_ptr<comm::Transport> transport = options.ranks;
  try {
    transport = comm::open_nccl(*options.ranks, comm::Seconds(options.rank_timeout));
  } catch (const Error& why) {
    info_.notes.push_back(fmt::format("the ranks' sums pass through the host: {}", why.what()));
  }
  on_gpu_.emplace(transport,
                  comm::CommunicatorOptions{.device = Device::kCuda,
                                            .timeout = comm::Seconds(options.rank_timeout),
                                            .name = "tensors"});
  exchange_.connect(*on_gpu_);
}

std::span<const SampledToken> ParallelModel::lead(Order order,
                                                  std::span<const Segment> segments) try {
  const std::scoped_lock lock(mutex_);
  if (is_dismissed_) fail(ErrorKind::kSystem, "the process is ending");
  has_failed_ = true;  // Until the ranks are known to be in step again.
  announce(order, segments);
  const std::span<const SampledToken> sampled = obey(order, segments);
  has_failed_ = false;
  return sampled;
} catch (const OutOfMemory& error) {
  throw Error(error.what(), error.kind());  // The other ranks are left in the middle of the step.
}

void ParallelModel::announce(Order order, std::span<const Segment> segments) {
  words_ = {0, static_cast<int32_t>(order)};
  for (const auto& [tokens, position, pages, is_prompt, sampling, copies, rope_length, state,
                    unsampled, adapter, parts, images] : segments) {
    for (const size_t count : {tokens.size(), pages.size(), sampling.size(), copies.size()}) {
      words_.push_back(static_cast<int32_t>(count));
    }
    words_.insert(words_.end(), {position, is_prompt ? 1 : 0, rope_length});
    words_.insert(words_.end(), {state.slot, state.source, state.behind, state.tentative,
                                 state.snapshot, state.snapshot_at});
    words_.insert(words_.end(), {unsampled, adapter, parts.instruction, parts.pair_start});
    words_.insert(words_.end(), tokens.begin(), tokens.end());
    words_.insert(words_.end(), pages.begin(), pages.end());
    words_.insert(words_.end(), copies.begin(), copies.end());
  }
  words_[0] = static_cast<int32_t>(words_.size());
  broadcast();
}

void ParallelModel::broadcast() {
  const auto pass = [&](int64_t first, int64_t end) {
    words_.resize(std::max(end, std::ssize(words_)));
    control_.broadcast({&words_[first], DType::kI32, end - first}, 0,
                       {"none", comm::Recipe::kOneShot});
  };
  pass(0, kFirstWords);
  if (words_[0] > kFirstWords) pass(kFirstWords, words_[0]);
  words_.resize(words_[0]);
}

void ParallelModel::follow() {
  std::vector<Segment> segments;
  // Only rank 0's tokens count, so these are the cheapest.
  const StepLimits& limits = loop_options_.step;
  const std::vector<SamplingParams> sampling(limits.sequences + limits.budget.scores);
  for (broadcast(); words_[1] != static_cast<int32_t>(Order::kStop); broadcast()) {
    if (words_[1] == static_cast<int32_t>(Order::kWait)) continue;
    segments.clear();
    for (std::span<const int32_t> rest = std::span(words_).subspan(2); !rest.empty();) {
      const auto take = [&](int count) {
        return std::exchange(rest, rest.subspan(count)).first(count);
      };
      const std::span<const int32_t> head = take(17);
      const StateUse state{head[7], head[8], head[9], head[10], head[11], head[12]};
      segments.push_back({take(head[0]),
                          head[4],
                          take(head[1]),
                          head[5] != 0,
                          std::span(sampling).first(head[2]),
                          take(head[3]),
                          head[6],
                          state,
                          head[13],
                          head[14],
                          {head[15], head[16]}});
    }
    obey(static_cast<Order>(words_[1]), segments);
  }
}

/// While no step runs, this keeps the others from timing out.
void ParallelModel::keep_in_touch(comm::Seconds interval, const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  try {
    while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); })) {
      if (!has_failed_) announce(Order::kWait, {});
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the group tells the next step
  }
}

void follow(const ModelSource& model, const EngineOptions& options) {
  if (checked_ranks(options)->traits().rank == 0)
    fail("rank 0 makes the engine, and cannot follow");
  ParallelModel(open_source(model, options), options).follow();
}

}  // namespace tare
