// What passes and workflows ask about a graph's experts.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "graph/node.h"

namespace tare {

/// For each node, its rows for each token: one, or one for each chosen expert.
std::vector<int> rows_per_token(const std::vector<Node>& nodes);

/// The names of the matrices whose products are routing scores. A small error in one of those
/// changes which experts run, so they are never rounded.
std::set<std::string> routers_in(const std::vector<Node>& nodes);

/// Leaves an ExpertMatmul or a Mix with only these of its experts, of which there must be at least
/// one. Other nodes stay as they are. The Mixes of ranges that cover all experts add up to the
/// whole.
void keep_experts(Node& node, ExpertRange kept);

/// How many of the stack's `bytes` so many tokens are expected to read, if no expert is favoured.
int64_t bytes_read(const op::ExpertMatmul& op, int64_t bytes, int tokens);

}  // namespace tare
