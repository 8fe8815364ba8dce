// A step is two queues: the GPU's passes, and the collectives, each of which starts when its bucket
// is ready and the one before has ended. A collective is priced by the stages that comm/algorithms
// runs for it.
#include "tare/simulate.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace tare::train {
namespace {

using comm::Recipe;

/// Ranks that exchange with one another.
struct Team {
  double ranks;
  double on_one_node;
};

class CollectivePrices {
 public:
  CollectivePrices(const Cluster& cluster, const CodecSpeed& codec, Recipe algorithm,
                   int value_bytes)
      : cluster_(cluster),
        codec_(codec),
        algorithm_(algorithm),
        world_{static_cast<double>(cluster.gpus),
               static_cast<double>(std::min(cluster.gpus, cluster.gpus_per_node))},
        node_{world_.on_one_node, world_.on_one_node},
        column_{world_.ranks / world_.on_one_node, 1},
        widening_(4.0 / value_bytes) {}

  [[nodiscard]] double all_reduce(double bytes) const {
    if (algorithm_ == Recipe::kOneShot) return exchange(world_, bytes, 1, true, true);
    const double halves = reduce_scatter(bytes) + all_gather(bytes, true);
    if (algorithm_ != Recipe::kNative || column_.ranks == 1) return halves;
    const double tree = 2 * std::ceil(std::log2(column_.ranks)) * cluster_.latency +
                        2 * bytes / std::min(cluster_.node_bandwidth, inside_bandwidth());
    return std::min(halves, tree);
  }

  [[nodiscard]] double reduce_scatter(double bytes) const {
    const double share = bytes / world_.ranks;
    if (algorithm_ == Recipe::kNative) return ring(bytes);
    if (algorithm_ != Recipe::kTwoLevel)
      return exchange(world_, share, world_.ranks - 1, true, true);
    return column_.ranks * exchange(node_, share, 0, false, true) +
           exchange(column_, share * widening_, column_.ranks - 1, true, true, share);
  }

  [[nodiscard]] double all_gather(double bytes, bool is_coded) const {
    const double share = bytes / world_.ranks;
    if (algorithm_ == Recipe::kNative) return ring(bytes);
    if (algorithm_ != Recipe::kTwoLevel) return exchange(world_, share, 1, is_coded, false);
    return exchange(column_, share, 1, is_coded, false) +
           column_.ranks * exchange(node_, share, 0, false, false);
  }

 private:
  [[nodiscard]] double inside_bandwidth() const {
    return node_.ranks > 1 ? cluster_.gpu_bandwidth : cluster_.node_bandwidth;
  }

  /// Half of an all-reduce, in rings that leave each node once.
  [[nodiscard]] double ring(double bytes) const {
    const double between = column_.ranks > 1 ? cluster_.node_bandwidth : inside_bandwidth();
    return bytes * (1 - 1 / world_.ranks) / std::min(between, inside_bandwidth()) +
           (column_.ranks - 1) * cluster_.latency + (world_.ranks - 1) * cluster_.message_seconds;
  }

  /// Each rank sends `bytes` to each other one, of which it makes `frames` different ones. A lossy
  /// frame's size follows from its values, which are `narrow_bytes` in the gradients' type.
  [[nodiscard]] double exchange(Team team, double bytes, double frames, bool is_coded, bool adds,
                                double narrow_bytes = 0) const {
    if (team.ranks == 1) return 0;
    const bool codes = is_coded && codec_.name != "none";
    const double narrow = narrow_bytes > 0 ? narrow_bytes : bytes;
    const double frame =
        !codes ? bytes : narrow * codec_.share + (codec_.is_exact ? bytes - narrow : 0);
    const double outside = team.ranks - team.on_one_node;
    const double transfer = std::max(frame * (team.on_one_node - 1) / cluster_.gpu_bandwidth,
                                     frame * outside * node_.ranks / cluster_.node_bandwidth);
    double work = adds ? team.ranks * bytes / codec_.add : 0;
    if (codes) work += frames * bytes / codec_.encode + (team.ranks - 1) * bytes / codec_.decode;
    // Slices overlap the work with the transfer, but for the first and the last.
    constexpr double kSliceBytes = 1 << 20;
    const double slices = std::ceil(bytes / kSliceBytes);
    return std::max(transfer, work) + std::min(transfer, work) / slices +
           (team.ranks - 1) * cluster_.message_seconds + (outside > 0 ? cluster_.latency : 0);
  }

  const Cluster& cluster_;
  const CodecSpeed& codec_;
  Recipe algorithm_;
  Team world_;
  Team node_;
  Team column_;      // One rank of each node.
  double widening_;  // A node's sums are F32, whatever the gradients' type.
};

/// When the last of `count` pieces leaves two queues, of which the second takes each from the
/// first.
double through_two_queues(double count, double first, double second) {
  return first + second + (count - 1) * std::max(first, second);
}

StepPrediction predict(const TrainingJob& job, const Cluster& cluster, const CodecSpeed& codec,
                       Recipe algorithm) {
  const ModelShape& model = job.model;
  // A multiplication and an addition for each weight, and for half of the keys and of the values.
  const double token_flops = 2 * model.active_parameters + 2.0 * model.layers *
                                                               model.attention_width *
                                                               static_cast<double>(job.length);
  const double forward = static_cast<double>(job.tokens) * token_flops / cluster.flops;
  const double backward = 2 * forward;
  StepPrediction step{algorithm, forward + backward, forward + backward};
  if (cluster.gpus == 1) return step;

  const CollectivePrices prices(cluster, codec, algorithm, job.gradient_bytes);
  const double bytes = model.parameters * job.gradient_bytes;
  if (!job.is_sharded) {
    const double buckets = std::ceil(bytes / static_cast<double>(job.bucket_bytes));
    const double reduction = prices.all_reduce(bytes / buckets);
    step.seconds = forward + through_two_queues(buckets, backward / buckets, reduction);
    step.communication_seconds = buckets * reduction;
    return step;
  }
  const double layers = model.layers;
  const double gather = prices.all_gather(bytes / layers, codec.is_exact);
  const double scatter = prices.reduce_scatter(bytes / layers);
  // In the backward pass, a layer's reduction shares its queue with the next one's weights.
  step.seconds = through_two_queues(layers, gather, forward / layers) + gather + backward / layers +
                 (layers - 1) * std::max(backward / layers, gather + scatter) + scatter;
  step.communication_seconds = layers * (2 * gather + scatter);
  return step;
}

void require_positive(std::string_view name, double value, bool takes_zero = false) {
  if (!std::isfinite(value) || value < 0 || (value == 0 && !takes_zero)) {
    fail("{} cannot be {}", name, value);
  }
}

void check(const TrainingJob& job, const Cluster& cluster, const CodecSpeed& codec) {
  if (cluster.gpus < 1 || cluster.gpus > kMaxSimulatedGpus) {
    fail("expected 1 to {} GPUs, not {}", kMaxSimulatedGpus, cluster.gpus);
  }
  require_positive("the number of GPUs in a node", cluster.gpus_per_node);
  if (cluster.gpus > cluster.gpus_per_node && cluster.gpus % cluster.gpus_per_node != 0) {
    fail("{} GPUs do not fill nodes of {}", cluster.gpus, cluster.gpus_per_node);
  }
  require_positive("a GPU's speed", cluster.flops);
  require_positive("a GPU's bandwidth", cluster.gpu_bandwidth);
  require_positive("a node's bandwidth", cluster.node_bandwidth);
  require_positive("the latency", cluster.latency, true);
  require_positive("a message's time", cluster.message_seconds, true);
  require_positive("the number of parameters", job.model.parameters);
  require_positive("the number of active parameters", job.model.active_parameters);
  require_positive("the number of layers", job.model.layers);
  require_positive("the width of attention", job.model.attention_width, true);
  require_positive("the number of tokens", static_cast<double>(job.tokens));
  require_positive("a sequence's length", static_cast<double>(job.length));
  require_positive("a gradient's size", job.gradient_bytes);
  require_positive("a bucket's size", static_cast<double>(job.bucket_bytes));
  for (const double speed : {codec.encode, codec.decode, codec.add}) {
    require_positive("a codec's speed", speed);
  }
}

}  // namespace

std::vector<StepPrediction> simulate(const TrainingJob& job, const Cluster& cluster,
                                     const CodecSpeed& codec) {
  check(job, cluster, codec);
  std::vector<StepPrediction> steps;
  const auto add = [&](Recipe algorithm) {
    steps.push_back(predict(job, cluster, codec, algorithm));
  };
  if (codec.name == "none") add(Recipe::kNative);
  add(Recipe::kOneShot);
  if (!job.is_sharded) add(Recipe::kTwoShot);
  if (cluster.gpus > cluster.gpus_per_node && cluster.gpus_per_node > 1) add(Recipe::kTwoLevel);
  return steps;
}

}  // namespace tare::train
