// The low-precision twin of a model, with which it drafts for itself.
#pragma once

#include "graph/token_graph.h"

namespace tare {

/// The same graph, whose matrices become int4 as they are read. Coarser ones stay as they are.
TokenGraph draft_graph(const TokenGraph& graph);

}  // namespace tare
