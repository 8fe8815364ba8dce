#include "tare/tune.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <map>
#include <tuple>

#include "core/error.h"
#include "core/random_tensor.h"
#include "engine/source.h"
#include "graph/plan.h"
#include "graph/tuning.h"
#include "graph/weights.h"
#include "kernels/device_rows.h"
#include "workflows/contender.h"

namespace tare {
namespace {

/// A variant must take less than this share of the usual one's time, or the gain may be noise.
constexpr double kMargin = 0.97;
/// Logits are rarely wanted for more rows.
constexpr int kMostOutputs = 64;

/// A plan's matrices of one format, type and shape.
struct Kind {
  std::vector<std::shared_ptr<const PackedMatrix>> matrices;
  int most_rows = 0;
};

std::vector<Kind> find_kinds(const Plan& plan, LoadedWeights& weights) {
  std::map<std::tuple<int, int, std::string_view, DType>, Kind> kinds;
  for (int i = 0; i < std::ssize(plan.nodes); ++i) {
    if (!std::holds_alternative<op::Matmul>(plan.nodes[i].op)) continue;
    auto matrix = weights.matrix(i);
    if (matrix->variants().empty()) continue;
    const PackedMatrix::Info info = matrix->info();
    Kind& kind = kinds[{info.rows, info.columns, info.format, info.dtype}];
    kind.matrices.push_back(std::move(matrix));
    kind.most_rows = std::max(kind.most_rows,
                              plan.nodes[i].outputs_only ? kMostOutputs : Tuning::kLargestBucket);
  }
  std::vector<Kind> all;
  all.reserve(kinds.size());
  for (auto& [key, kind] : kinds) all.push_back(std::move(kind));
  return all;
}

/// One kind's variants on one bucket. The first contender is the kernel's own choice.
class Race {
 public:
  Race(Backend& backend, const Kind& kind, int batch)
      : first_(*kind.matrices[0]),
        info_(first_.info()),
        x_(backend, backend.operand_type(info_.dtype),
           read_floats(random_tensor({"x", DType::kF32, {batch, info_.columns}, 0, 1})),
           info_.columns),
        out_(backend, DType::kF32, batch, info_.rows) {
    // Weights should come from memory, as they do in a step. A CPU hardly waits for them once it
    // has many rows, and would take long over them all.
    int64_t bytes = 4 * backend.costs().cache_bytes;
    if (backend.device() == Device::kCpu) bytes /= batch;
    const auto matrices =
        std::span(kind.matrices)
            .first(std::clamp<int64_t>(bytes / info_.bytes, 1, std::ssize(kind.matrices)));
    std::vector<float> expected;
    for (int variant = -1; variant < std::ssize(first_.variants()); ++variant) {
      std::vector<Launch> launches;
      for (const auto& matrix : matrices) {
        launches.emplace_back([this, matrix, variant] {
          matrix->multiply({.x = *x_, .out = *out_, .variant = variant});
        });
      }
      contenders.emplace_back(backend, launches);
      const std::vector<float> found = out_.download();
      if (variant < 0) expected = found;
      if (!std::ranges::equal(std::as_bytes(std::span(found)),
                              std::as_bytes(std::span(expected)))) {
        fail("the variant {} changed a product, which is a fault in Tare",
             first_.variants()[variant]);
      }
    }
  }

  TunedProduct decide(Tuning& tuning) const {
    const auto best = std::ranges::min_element(contenders, {}, &Contender::seconds);
    const double usual = contenders[0].seconds();
    TunedProduct product{info_.rows, info_.columns, std::string(info_.format), x_->count, {},
                         usual,      usual};
    if (best->seconds() < kMargin * usual && best->always_beats(contenders[0])) {
      product.variant = first_.variants()[best - contenders.begin() - 1];
      product.seconds = best->seconds();
    }
    tuning.choose(info_, product.batch, product.variant);
    return product;
  }

  std::vector<Contender> contenders;

 private:
  const PackedMatrix& first_;
  PackedMatrix::Info info_;
  DeviceRows x_;
  DeviceRows out_;
};

/// Kinds take turns, so that each pushes the others' weights out of the caches.
void run_races(std::deque<Race>& races) {
  size_t most = 0;
  for (const Race& race : races) most = std::max(most, race.contenders.size());
  for (size_t turn = 0; turn < kRounds * most; ++turn) {
    for (Race& race : races) {
      if (turn % most < race.contenders.size()) race.contenders[turn % most].time_once();
    }
  }
}

}  // namespace

TuneResult tune(const ModelSource& source, const TuneOptions& options) {
  const Model model = open_source(source, options.base);
  const auto [backend, notes] = open_backend(options.device);
  TuneResult result{backend->description(), notes, Tuning::file_for(*backend)};
  Tuning tuning = Tuning::load(*backend);
  tuning.save(*backend);  // A cache that cannot be written should say so before the work.

  const auto report = [&](int batch) {
    if (!options.on_progress) return;
    options.on_progress(std::bit_width<unsigned>(batch),
                        std::bit_width<unsigned>(Tuning::kLargestBucket));
  };
  const Plan plan(model.graph, *backend, true);
  LoadedWeights weights(*backend, plan.nodes,
                        {.weights = options.device.weights,
                         .on_progress = [&](int64_t /*done*/, int64_t /*total*/) { report(0); }});
  const std::vector<Kind> kinds = find_kinds(plan, weights);
  for (int batch = 1; batch <= Tuning::kLargestBucket; batch *= 2) {
    std::deque<Race> races;
    for (const Kind& kind : kinds) {
      if (batch <= kind.most_rows) races.emplace_back(*backend, kind, batch);
    }
    run_races(races);
    for (const Race& race : races) result.products.push_back(race.decide(tuning));
    report(batch);
  }
  tuning.save(*backend);
  return result;
}

}  // namespace tare
