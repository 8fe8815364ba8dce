#include "compiler/tuner.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "compiler/race.h"
#include "core/random_tensor.h"
#include "device/device_rows.h"

namespace tare {
namespace {

/// The library makes answers depend on batching. That is worth it only if a model's own kernels
/// would take this many times as long over its longest prefill.
constexpr double kLibraryMargin = 1.1;
constexpr int kLeastLibraryRows = 64;

/// The index of the library among a matrix's variants, if it may serve the call's prefill.
std::optional<int> library_for(const PackedMatrix& matrix, const MatmulArguments& call) {
  const auto names = matrix.variants();
  const auto name = std::ranges::find(names, kLibraryVariant);
  if (name == names.end() || call.routing.is_set() || call.x.count < kLeastLibraryRows) return {};
  return static_cast<int>(name - names.begin());
}

/// The call for a bucket's tokens, if it has more than the bucket before.
std::optional<MatmulArguments> in_bucket(MatmulArguments call, int bucket) {
  if (call.x.count <= bucket / 2) return std::nullopt;
  const int tokens = std::min(bucket, call.x.count);
  call.out.count = call.out.count / call.x.count * tokens;
  call.x.count = call.routing.topk.count = tokens;
  return call;
}

MatmulArguments as_prefill(MatmulArguments call) {
  call.prefill_rows = call.x.count;
  return call;
}

/// Random rows for a call, and random choices of experts.
class Operands {
 public:
  Operands(dev::Device& device, const MatmulArguments& shapes)
      : x_(device, shapes.x.dtype,
           read_floats(random_tensor({"x", DType::kF32, {shapes.x.count, shapes.x.width}, 0, 1})),
           shapes.x.width),
        out_(device, shapes.out.dtype, shapes.out.count, shapes.out.width) {
    const Routing& routing = shapes.routing;
    if (!routing.is_set()) return;
    const uint64_t experts = std::max(routing.experts.count, routing.chosen());
    std::vector<float> topk(size_t{2} * routing.pairs());
    for (size_t i = 0; i < topk.size(); ++i) {
      const uint64_t row = i / routing.topk.width;
      topk[i] = static_cast<float>(routing.experts.first + (mix_bits(row) + i) % experts);
    }
    topk_.emplace(device, DType::kF32, topk, routing.topk.width);
  }

  [[nodiscard]] MatmulArguments in(MatmulArguments call) const {
    call.x = x_->slice(0, call.x.count);
    call.out = out_->slice(0, call.out.count);
    if (topk_) call.routing.topk = (*topk_)->slice(0, call.x.count);
    return call;
  }

 private:
  DeviceRows x_;
  DeviceRows out_;
  std::optional<DeviceRows> topk_;
};

}  // namespace

/// One kind's variants on one bucket.
class Tuner::Race {
 public:
  Race(dev::Device& device, const Kind& kind, const MatmulArguments& call)
      : device_(device), kind_(kind), first_(*kind.matrices[0]), call_(call) {
    const std::optional<int> library = library_for(first_, call);
    if (library) library_.emplace(enter(as_prefill(call), *library));
    // Whatever differs from the plainest variant is left out, even the kernel's own choice.
    const std::vector<float> expected = last_rows_from(0);
    for (int variant = -1; variant < std::ssize(first_.variants()); ++variant) {
      if (variant >= 0 && first_.variants()[variant] == kLibraryVariant) continue;
      const std::vector<float> found = last_rows_from(variant);
      if (std::ranges::equal(std::as_bytes(std::span(found)), std::as_bytes(std::span(expected)))) {
        variants_.enter(variant, enter(call, variant));
      }
    }
  }

  /// The library has the turn after the last variant's.
  [[nodiscard]] size_t turns() const { return variants_.size() + 1; }

  void take_turn(size_t turn, bool is_first) {
    if (turn == variants_.size() && library_) library_->time_once();
    if (turn < variants_.size()) variants_.take_turn(turn, is_first);
  }

  TunedProduct decide(Tuning& tuning) const {
    const auto& [variant, timed] = variants_.winner();
    const std::string_view name = variant < 0 ? "" : first_.variants()[variant];
    tuning.choose(first_.info(), call_, name);
    return product(name, timed);
  }

  /// The time of all matrices of the kind, on Tare's kernels or on whichever is quicker.
  [[nodiscard]] double total_seconds(bool with_library) const {
    const double own = variants_.quickest().timed.seconds();
    return static_cast<double>(kind_.matrices.size()) *
           (with_library && library_ ? std::min(own, library_->seconds()) : own);
  }

  std::optional<TunedProduct> decide_prefill(Tuning& tuning, bool allows_library) const {
    if (!library_) return std::nullopt;
    const bool wins = allows_library && total_seconds(true) < kMargin * total_seconds(false);
    tuning.choose(first_.info(), as_prefill(call_), wins ? kLibraryVariant : "");
    return wins ? std::optional(product(kLibraryVariant, *library_)) : std::nullopt;
  }

 private:
  /// Weights should come from memory, as they do in a step. A CPU hardly waits for them once it has
  /// many rows, and would take long over them all.
  [[nodiscard]] BenchmarkCase enter(MatmulArguments call, int variant) const {
    const Routing& routing = call.routing;
    int64_t each = first_.info().bytes;
    if (routing.is_set()) each = std::min(each, each * routing.pairs() / routing.experts.count + 1);
    const int64_t bytes =
        4 * device_.costs().cache_bytes / (device_.kind() == Device::kCpu ? call.x.count : 1);
    const int64_t count = std::clamp<int64_t>(ceil_div(bytes, each), 1, std::ssize(kind_.matrices));
    call.variant = variant;
    std::vector<Launch> launches;
    for (const auto& matrix : std::span(kind_.matrices).first(count)) {
      launches.emplace_back([matrix, call] { matrix->run(call); });
    }
    return {device_, launches, 5e-4};
  }

  [[nodiscard]] std::vector<float> last_rows_from(int variant) const {
    MatmulArguments call = call_;
    call.variant = variant;
    first_.run(call);
    const int count = std::min(call.out.count, 4);
    std::vector<float> values(static_cast<size_t>(count) * call.out.width);
    download_rows(device_, values, call.out.slice(call.out.count - count, count));
    return values;
  }

  [[nodiscard]] TunedProduct product(std::string_view variant, const BenchmarkCase& timed) const {
    const PackedMatrix::Info info = first_.info();
    return {info.rows,      info.columns,         std::string(info.format),
            call_.x.count,  std::string(variant), variants_.usual().timed.seconds(),
            timed.seconds()};
  }

  dev::Device& device_;
  const Kind& kind_;
  const PackedMatrix& first_;
  MatmulArguments call_;
  tare::Race<int> variants_;
  std::optional<BenchmarkCase> library_;
};

Tuner::Tuner(dev::Device& device, const Plan& plan, LoadedWeights& weights, Scope scope)
    : device_(device) {
  std::map<std::string, size_t> known;
  for (int i = 0; i < std::ssize(plan.nodes); ++i) {
    const PlanNode& node = plan.nodes[i];
    const auto* plain = node.kernel.as<fused::Matmul>();
    const auto* routed = node.kernel.as<fused::ExpertMatmul>();
    if (plain == nullptr && routed == nullptr) continue;
    auto matrix = weights.matrix(i);
    const PackedMatrix::Info info = matrix->info();
    if (matrix->variants().empty() || int64_t{info.rows} * info.columns < scope.least_weights)
      continue;
    const int tokens =
        std::min(node.outputs_only ? scope.outputs : scope.tokens, plan.costs.most_rows);
    MatmulArguments call{.x = {nullptr, device.operand_type(info.dtype), tokens, info.columns},
                         .out = {nullptr, node.dtype, tokens, node.width},
                         .gate = plain != nullptr ? plain->gate : routed->gate};
    if (routed != nullptr) {
      call.routing = {{nullptr, DType::kF32, tokens, 2 * node.rows_each}, routed->experts};
      call.out.count = call.routing.pairs();
    }
    const auto [place, is_new] = known.try_emplace(Tuning::kind_of(info, call), kinds_.size());
    if (is_new) kinds_.push_back({{}, call});
    Kind& kind = kinds_[place->second];
    kind.matrices.push_back(std::move(matrix));
    if (tokens > kind.call.x.count) kind.call = call;
  }
}

bool Tuner::is_covered_by(const Tuning& tuning) const {
  return std::ranges::all_of(kinds_, [&](const Kind& kind) {
    const PackedMatrix& matrix = *kind.matrices[0];
    // A larger bucket is never timed without the smaller ones.
    return tuning.has(matrix.info(),
                      library_for(matrix, kind.call) ? as_prefill(kind.call) : kind.call);
  });
}

std::vector<TunedProduct> Tuner::run(Tuning& tuning,
                                     const std::function<void(int)>& on_bucket) const {
  std::deque<Operands> operands;
  int most_tokens = 0;
  for (const Kind& kind : kinds_) {
    operands.emplace_back(device_, kind.call);
    most_tokens = std::max(most_tokens, kind.call.x.count);
  }
  std::vector<TunedProduct> products;
  std::optional<bool> allows_library;
  for (auto bucket = static_cast<int>(std::bit_ceil<unsigned>(most_tokens)); bucket > 0;
       bucket /= 2) {
    std::deque<Race> races;
    size_t turns = 0;
    for (size_t i = 0; i < kinds_.size(); ++i) {
      if (const auto call = in_bucket(kinds_[i].call, bucket)) {
        turns =
            std::max(turns, races.emplace_back(device_, kinds_[i], operands[i].in(*call)).turns());
      }
    }
    // Kinds take turns, so that each pushes the others' weights out of the caches.
    for (size_t turn = 0; turn < kRounds * turns; ++turn) {
      for (Race& race : races) race.take_turn(turn % turns, turn < turns);
    }
    if (!allows_library) {
      double excess = 0;
      for (const Race& race : races)
        excess += race.total_seconds(false) - kLibraryMargin * race.total_seconds(true);
      allows_library = excess > 0;
    }
    for (const Race& race : races) {
      products.push_back(race.decide(tuning));
      if (const auto product = race.decide_prefill(tuning, *allows_library))
        products.push_back(*product);
    }
    if (on_bucket) on_bucket(bucket);
  }
  std::ranges::stable_sort(products, {}, &TunedProduct::batch);
  return products;
}

}  // namespace tare
