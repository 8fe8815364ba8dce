#include <bit>

#include "compiler/generated/loops.h"
#include "core/numeric.h"

namespace tare::gen {
namespace {

/// The elements that a task should have: some microseconds on a core, or a few for each lane.
constexpr int64_t kCpuTaskElements = 1 << 14;
constexpr int64_t kGpuTaskElements = 256;
constexpr int kMostUnrolled = 4;

/// A loop and the one inside it become one, if every address treats them so.
void merge_loops(LoopNest& nest, const std::vector<int>& chain) {
  for (size_t i = 1; i < chain.size(); ++i) {
    Loop& outer = nest.loops.at(chain[i - 1]);
    Loop& inner = nest.loops.at(chain[i]);
    if (!std::ranges::all_of(nest.code, [&](const Instruction& each) {
          return each.affine.factor_of(chain[i - 1]) ==
                 each.affine.factor_of(chain[i]) * inner.extent;
        })) {
      continue;
    }
    for (Instruction& each : nest.code) each.affine.terms.erase(chain[i - 1]);
    inner.chunk = outer.chunk;
    inner.total = outer.total * inner.extent;
    inner.extent *= std::exchange(outer.extent, 1);
    outer.is_merged = true;
  }
}

bool depends_on(const LoopNest& nest, int at, int loop) {
  return at == loop || std::ranges::any_of(nest.code[at].used(),
                                           [&](int used) { return depends_on(nest, used, loop); });
}

/// Whether lanes that ran along a loop of the domain would suit a reduction inside that loop.
bool suits(const LoopNest& nest, const Instruction& reduction, int loop) {
  const int inner = reduction.operands.back();
  if (const std::vector<int>& bounds = nest.code[inner].operands; !bounds.empty()) {
    return !depends_on(nest, bounds[0], loop);
  }
  const int chunk = nest.loops.at(inner).chunk;
  if (chunk != kNone && nest.code[chunk].affine.factor_of(loop) != 0) return false;
  const auto runs_along = [&](int counter) {
    return std::ranges::any_of(nest.code, [&](const Instruction& each) {
      return each.kind == Instruction::Kind::kLoad &&
             nest.encloses(reduction.operands[1], each.scope) &&
             each.affine.factor_of(counter) == 1;
    });
  };
  return runs_along(loop) || !runs_along(inner);
}

std::vector<int> choose_vector_loops(const LoopNest& nest) {
  int along = kNone;
  int64_t least_stride = INT64_MAX;
  for (const Instruction& store : nest.code) {
    if (store.kind != Instruction::Kind::kStore || nest.domain.empty() ||
        store.scope != nest.domain.back())
      continue;
    for (const auto& [loop, stride] : store.affine.terms) {
      if (stride < least_stride) std::tie(along, least_stride) = std::pair(loop, stride);
    }
    break;
  }
  for (const Instruction& each : nest.code) {
    if (each.kind != Instruction::Kind::kReduce || !nest.encloses(along, each.scope)) continue;
    const bool counts_chunks = std::ranges::any_of(nest.loops, [&](const auto& loop) {
      return loop.second.chunk != kNone &&
             nest.code[loop.second.chunk].affine.factor_of(along) != 0;
    });
    if (counts_chunks || !suits(nest, each, along)) along = kNone;
  }
  std::vector<int> loops = {along};
  for (const Instruction& each : nest.code) {
    if (each.kind == Instruction::Kind::kReduce && !nest.encloses(along, each.scope) &&
        nest.code[each.operands.back()].operands.empty()) {
      loops.push_back(each.operands.back());
    }
  }
  return loops;
}

/// A reduction down columns, or over edges, then reads several cache lines of each row at once.
void unroll_around_reductions(LoopNest& nest) {
  for (int at = 0; at < std::ssize(nest.code); ++at) {
    if (nest.code[at].kind != Instruction::Kind::kReduce || nest.vector_loop[at] == kNone) continue;
    Loop& loop = nest.loops.at(nest.vector_loop[at]);
    const auto vectors = static_cast<uint64_t>(ceil_div(loop.extent, int64_t{nest.lanes}));
    loop.unrolled = static_cast<int>(std::min<uint64_t>(std::bit_ceil(vectors), kMostUnrolled));
  }
}

/// Loops that come after a reduction stay whole, or each of their tiles would repeat it.
void cut_tiles(LoopNest& nest, int64_t task_elements) {
  int64_t work = 1;
  int deepest_cut = INT32_MAX;
  bool transposes = false;
  for (int at = 0; at < std::ssize(nest.code); ++at) {
    const Instruction& each = nest.code[at];
    transposes |=
        each.kind == Instruction::Kind::kLoad && each.affine.factor_of(nest.vector_loop[at]) >= 16;
    if (each.kind != Instruction::Kind::kReduce) continue;
    deepest_cut = std::min(deepest_cut, nest.loops.at(each.operands[1]).depth - 1);
    int64_t terms = 1;
    for (size_t i = 1; i < each.operands.size(); ++i)
      terms *= nest.loops.at(each.operands[i]).extent;
    if (!nest.domain.empty() && each.scope == nest.domain.back()) work = std::max(work, terms);
  }
  for (auto at = nest.domain.rbegin(); at != nest.domain.rend(); ++at) {
    Loop& loop = nest.loops.at(*at);
    int64_t tile = std::max<int64_t>(task_elements / work, 1);
    if (nest.vector_loop[*at] == *at) {
      tile = round_up(transposes && nest.domain.size() > 1 ? std::min<int64_t>(tile, 64) : tile,
                      nest.lanes * loop.unrolled);
    }
    loop.tile = loop.depth > deepest_cut ? loop.extent : std::min(tile, loop.extent);
    work *= loop.tile;
  }
}

}  // namespace

bool LoopNest::encloses(int outer, int scope) const {
  while (scope != kNone && scope != outer) scope = code[scope].scope;
  return scope != kNone;
}

int64_t LoopNest::tasks() const {
  int64_t count = 1;
  for (const int loop : domain) count *= ceil_div(loops.at(loop).extent, loops.at(loop).tile);
  return count;
}

void mark_vectors(LoopNest& nest, const std::vector<int>& along) {
  nest.vector_loop.assign(nest.code.size(), kNone);
  for (int at = 0; at < std::ssize(nest.code); ++at) {
    const Instruction& each = nest.code[at];
    int& own = nest.vector_loop[at];
    if (each.kind == Instruction::Kind::kLoop) {
      if (std::ranges::count(along, at) > 0) own = at;
    } else if (each.kind == Instruction::Kind::kTap) {
      own = along[0];
    } else if (each.kind == Instruction::Kind::kReduce) {
      if (nest.encloses(along[0], each.scope)) own = along[0];
    } else {
      for (const int used : each.used()) own = std::max(own, nest.vector_loop[used]);
    }
  }
}

void schedule(LoopNest& nest, const Target& target) {
  merge_loops(nest, nest.domain);
  std::erase_if(nest.domain, [&](int loop) { return nest.loops.at(loop).is_merged; });
  for (const Instruction& each : nest.code) {
    if (each.kind == Instruction::Kind::kReduce)
      merge_loops(nest, {each.operands.begin() + 1, each.operands.end()});
  }
  mark_vectors(nest, choose_vector_loops(nest));
  int widest = 4;
  for (int at = 0; at < std::ssize(nest.code); ++at) {
    const Instruction& each = nest.code[at];
    const bool is_wide = bits_of(each.dtype) == 64 && each.kind != Instruction::Kind::kLoop;
    const bool is_summed = each.kind == Instruction::Kind::kReduce;
    if (is_wide && (nest.vector_loop[at] != kNone || is_summed)) widest = 8;
  }
  nest.lanes = target.lanes(widest);
  unroll_around_reductions(nest);
  cut_tiles(nest, target.is_gpu ? kGpuTaskElements : kCpuTaskElements);
}

}  // namespace tare::gen
