// Puts a plan into words and bytes.
#pragma once

#include "graph/batch.h"
#include "graph/load_options.h"
#include "kernels/backend.h"
#include "tare/explanation.h"
#include "tare/graph.h"

namespace tare {

struct Workload {
  Batch::Size size;
  int context = 0;  ///< The tokens in each sequence's cache before the step.
  Weights weights = Weights::kLossless;
  KvOptions kv = {};
};

Explanation describe_plans(const Graph& graph, const OpenedBackend& opened, const Workload& work);

}  // namespace tare
