// Predicts a data-parallel training step on a cluster that is only described.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tare/collectives.h"

namespace tare::train {

constexpr int kMaxSimulatedGpus = 1 << 20;

struct ModelShape {
  double parameters = 0;
  double active_parameters = 0;  ///< Those that one token is multiplied by.
  int layers = 1;
  int attention_width = 0;  ///< Of the queries, as a mean over the layers.
};

/// Of one of random_model_shapes(), or of the text of a config.json.
TARE_API ModelShape model_shape(std::string_view config);

struct TrainingJob {
  ModelShape model;
  std::int64_t tokens = 8192;  ///< On each GPU, in each step.
  std::int64_t length = 4096;  ///< Of a sequence.
  int gradient_bytes = 2;      ///< Of one value.
  std::int64_t bucket_bytes = 25 << 20;
  /// As FSDP: each layer's weights are gathered for both passes, and its gradients scattered.
  bool is_sharded = false;
};

/// Bandwidths are bytes a second, in each direction. Switches are never the limit.
struct Cluster {
  int gpus = 8;
  int gpus_per_node = 8;
  double flops = 400e12;          ///< What a GPU achieves in training.
  double gpu_bandwidth = 450e9;   ///< From one GPU to the others of its node.
  double node_bandwidth = 50e9;   ///< From all of a node's GPUs together to other nodes.
  double latency = 10e-6;         ///< Of a message between nodes.
  double message_seconds = 1e-6;  ///< For which each message keeps its sender busy.
};

/// Speeds are bytes of uncoded values a second.
struct CodecSpeed {
  std::string name;
  bool is_exact = true;
  double share = 1;  ///< Of the bytes that remain.
  double encode = 0;
  double decode = 0;
  double add = 0;      ///< Of each term of a sum.
  std::string device;  ///< Where it was measured.
};

/// On values that look like gradients. "none" only adds.
TARE_API CodecSpeed measure_codec(std::string_view name, DType dtype, Device device);

struct StepPrediction {
  comm::Recipe algorithm = comm::Recipe::kNative;
  double seconds = 0;
  double compute_seconds = 0;
  double communication_seconds = 0;  ///< Much of which overlaps the computing.
};

/// One for each algorithm that can run with this codec on this cluster. kNative is the engine's
/// ring or tree, whichever is quicker.
TARE_API std::vector<StepPrediction> simulate(const TrainingJob& job, const Cluster& cluster,
                                              const CodecSpeed& codec);

}  // namespace tare::train
