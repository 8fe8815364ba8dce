// Each instruction goes into the outermost loop that has all that it uses, and equal ones are made
// once. So a row's maximum lands before the loop over that row, and no pass has to hoist it.
#include <set>

#include "compiler/generated/loops.h"
#include "core/error.h"

namespace tare::gen {

void Affine::add(const Affine& other, int64_t factor) {
  offset += factor * other.offset;
  for (const auto& [term, by] : other.terms) {
    terms[term] += factor * by;
    if (terms[term] == 0) terms.erase(term);
  }
}

int64_t Affine::factor_of(int term) const {
  const auto found = terms.find(term);
  return found == terms.end() ? 0 : found->second;
}

std::vector<int> Instruction::used() const {
  std::vector<int> all = operands;
  for (const auto& [term, factor] : affine.terms) all.push_back(term);
  if (guard != kNone) all.push_back(guard);
  return all;
}

namespace {

using Kind = Instruction::Kind;
using Index = std::vector<Affine>;

/// The instructions that an element may cost beyond the least, before its node is stored instead.
constexpr int kRepeatedCost = 32;
constexpr int kBroadcastCost = 12;
constexpr int kMostInstructions = 1500;
constexpr int kMostVisits = 200'000;

Affine affine_of(int instruction) { return {0, {{instruction, 1}}}; }

/// A reduction would be in its place if these axes of the domain were the outermost.
struct Misplaced {
  int node;
  std::set<int> axes;
};

/// The walk back through views, maps and overlays, which kernels and stencils share.
class Slicer {
 public:
  Slicer(const std::vector<TensorNode>& nodes, const Shape& domain, const std::vector<int>& order)
      : nodes_(nodes), place_(domain.size()) {
    for (const int axis : order) {
      nest_.domain.push_back(
          open_loop(nest_.domain.empty() ? kNone : nest_.domain.back(), {.extent = domain[axis]}));
      place_[axis] = affine_of(nest_.domain.back());
    }
  }
  virtual ~Slicer() = default;

 protected:
  struct Range {
    int64_t least;
    int64_t most;
  };

  /// The instruction for an element, whose index is in range wherever the guard is true.
  int element(int at, Index index, int guard) {
    const TensorNode& node = nodes_[at];
    for (int axis = 0; axis < node.rank(); ++axis) {
      if (node.shape[axis] == 1) index[axis] = {};
    }
    guard = needed_guard(guard, index);
    auto& known = known_[{at, index}];
    for (int outer = guard;; outer = guards_[outer].outer) {
      if (const auto found = known.find(outer); found != known.end()) return found->second;
      if (outer == kNone) break;
    }
    const std::optional<int> own = intercept(at, index, guard);
    return known[guard] = own ? *own : compute(node, index, guard);
  }

  /// The element, if it is not the walk's to compute.
  virtual std::optional<int> intercept(int at, const Index& index, int guard) = 0;
  [[nodiscard]] virtual int needed_guard(int guard, const Index& /*index*/) const { return guard; }

  int emit(Instruction added) {
    if (added.kind != Kind::kReduce) added.scope = scope_of(added.used());
    const auto [entry, is_new] = numbers_.try_emplace(added, nest_.code.size());
    if (is_new) nest_.code.push_back(std::move(added));
    return entry->second;
  }

  /// The nest, with only its loops and what these instructions depend on.
  LoopNest take_nest(std::set<int> needed) {
    for (int at = static_cast<int>(nest_.code.size()) - 1; at >= 0; --at) {
      Instruction& each = nest_.code[at];
      if (each.kind == Kind::kLoop) {
        needed.insert(nest_.loops.at(at).chunk);
      } else if (!needed.contains(at)) {
        each = {.kind = Kind::kUnused, .dtype = DType::kBool};
      }
      for (const int used : each.used()) needed.insert(used);
    }
    return std::move(nest_);
  }

  int open_loop(int scope, Loop loop, std::vector<int> bounds = {}) {
    const int number = static_cast<int>(nest_.code.size());
    nest_.code.push_back({.kind = Kind::kLoop, .operands = std::move(bounds), .scope = scope});
    loop.depth = depth_of(scope) + 1;
    nest_.loops[number] = loop;
    return number;
  }

  [[nodiscard]] int depth_of(int scope) const {
    return scope == kNone ? 0 : nest_.loops.at(scope).depth;
  }

  template <class Instructions>
  [[nodiscard]] int scope_of(const Instructions& used) const {
    int deepest = kNone;
    for (const int each : used) {
      const int scope = nest_.code[each].kind == Kind::kLoop ? each : nest_.code[each].scope;
      if (depth_of(scope) > depth_of(deepest)) deepest = scope;
    }
    return deepest;
  }

  int buffer_of(Access access) {
    const auto found = std::ranges::find(nest_.buffers, access);
    if (found != nest_.buffers.end()) return static_cast<int>(found - nest_.buffers.begin());
    nest_.buffers.push_back(access);
    return static_cast<int>(nest_.buffers.size()) - 1;
  }

  [[nodiscard]] Affine address(int at, const Index& index) const {
    Affine sum;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      if (nodes_[at].shape[axis] != 1) sum.add(index[axis], nodes_[at].strides[axis]);
    }
    return sum;
  }

  [[nodiscard]] int condition_of(int guard) const {
    return guard == kNone ? kNone : guards_[guard].all;
  }

  /// Bounds on a value, where the guard is true.
  [[nodiscard]] Range range_of(const Affine& value, int guard) const {
    Range range{value.offset, value.offset};
    for (const auto& [term, factor] : value.terms) {
      const Instruction& source = nest_.code[term];
      const bool counts = source.kind == Kind::kLoop && source.operands.empty();
      const int64_t extent = counts ? nest_.loops.at(term).extent : source.extent;
      (factor < 0 ? range.least : range.most) += factor * ((extent > 0 ? extent : INT32_MAX) - 1);
    }
    for (; guard != kNone; guard = guards_[guard].outer) {
      const Instruction& within = nest_.code[guards_[guard].within];
      if (within.affine.terms != value.terms) continue;
      const int64_t shift = value.offset - within.affine.offset;
      range = {std::max(range.least, shift), std::min(range.most, shift + within.extent - 1)};
    }
    return range;
  }

  struct Guard {
    int outer;
    int within;
    int all;  ///< Whether that and the outer ones are true.
  };

  const std::vector<TensorNode>& nodes_;
  LoopNest nest_;
  Index place_;  ///< In the domain.
  std::vector<Guard> guards_;

 private:
  int compute(const TensorNode& node, const Index& index, int guard) {
    if (const auto* constant = node.as<Constant>()) {
      // The extent keeps an undefined value apart from a zero.
      return emit({.kind = Kind::kConstant,
                   .dtype = node.dtype,
                   .bits = constant->bits,
                   .extent = constant->is_undefined ? 1 : 0});
    }
    if (node.as<Iota>()) return emit({.kind = Kind::kIndex, .affine = index[0]});
    if (const auto* reindex = node.as<Reindex>()) {
      Index source;
      for (size_t from = 0; from < reindex->matrix.size(); ++from) {
        source.push_back({reindex->offsets[from]});
        for (size_t to = 0; to < index.size(); ++to)
          source[from].add(index[to], reindex->matrix[from][to]);
      }
      return element(node.inputs[0], source, guard);
    }
    if (const auto* overlay = node.as<Overlay>()) return lay_over(node, *overlay, index, guard);
    Instruction map{.kind = Kind::kMap, .dtype = node.dtype, .function = node.as<Map>()->function};
    for (const int input : node.inputs) map.operands.push_back(element(input, index, guard));
    const bool is_copy =
        map.function == Function::kCopy && nodes_[node.inputs[0]].dtype == node.dtype;
    return is_copy ? map.operands[0] : emit(map);
  }

  int lay_over(const TensorNode& node, const Overlay& overlay, const Index& index, int guard) {
    Index inner = index;
    Affine& place = inner[overlay.axis];
    place.offset -= overlay.first;
    const int64_t count = nodes_[node.inputs[1]].shape[overlay.axis];
    const Range range = range_of(place, guard);
    if (range.least >= 0 && range.most < count) return element(node.inputs[1], inner, guard);
    const int base = element(node.inputs[0], index, guard);
    if (range.most < 0 || range.least >= count) return base;

    int within =
        emit({.kind = Kind::kWithin, .dtype = DType::kBool, .affine = place, .extent = count});
    const auto [entry, is_new] = guard_numbers_.try_emplace({guard, within}, guards_.size());
    if (is_new)
      guards_.push_back(
          {guard, within, guard == kNone ? within : both(condition_of(guard), within)});
    int patch = element(node.inputs[1], inner, entry->second);
    if (patch == base ||
        (nest_.code[base].kind == Kind::kConstant && nest_.code[base].extent != 0)) {
      return patch;
    }
    // A box is an overlay on each axis, and needs only one choice.
    if (const Instruction choice = nest_.code[patch];
        choice.function == Function::kSelect && choice.operands[2] == base) {
      within = both(within, choice.operands[0]);
      patch = choice.operands[1];
    }
    return emit({.kind = Kind::kMap,
                 .dtype = node.dtype,
                 .operands = {within, patch, base},
                 .function = Function::kSelect});
  }

  int both(int a, int b) {
    return emit({.kind = Kind::kMap,
                 .dtype = DType::kBool,
                 .operands = {a, b},
                 .function = Function::kAnd});
  }

  std::map<Instruction, int> numbers_;
  std::map<std::pair<int, int>, int> guard_numbers_;
  std::map<std::pair<int, Index>, std::map<int, int>> known_;  ///< And then by guard.
};

class KernelSlicer : public Slicer {
 public:
  KernelSlicer(const std::vector<TensorNode>& nodes, const std::vector<bool>& is_stored,
               const std::vector<int>& members, const Shape& domain, const std::vector<int>& order)
      : Slicer(nodes, domain, order), is_stored_(is_stored), members_(members), order_(order) {}

  LoopNest run() {
    std::set<int> stores;
    for (const int member : members_) {
      root_ = member;
      const Affine where = address(member, place_);
      require_own_loops(member, {where});
      const int value = element(member, place_, kNone);
      stores.insert(emit({.kind = Kind::kStore,
                          .dtype = nodes_[member].dtype,
                          .operands = {value},
                          .affine = where,
                          .buffer = buffer_of({member})}));
    }
    return take_nest(std::move(stores));
  }

 private:
  static std::set<int> terms_of(const Index& index) {
    std::set<int> terms;
    for (const Affine& each : index) {
      for (const auto& [term, factor] : each.terms) terms.insert(term);
    }
    return terms;
  }

  [[nodiscard]] int needed_guard(int guard, const Index& index) const override {
    const auto matters = [&](const auto& term) {
      return std::ranges::any_of(index,
                                 [&](const Affine& a) { return a.terms.contains(term.first); });
    };
    while (guard != kNone &&
           std::ranges::none_of(nest_.code[guards_[guard].within].affine.terms, matters)) {
      guard = guards_[guard].outer;
    }
    return guard;
  }

  std::optional<int> intercept(int at, const Index& index, int guard) override {
    const TensorNode& node = nodes_[at];
    if (is_loaded(at)) {
      if (std::ranges::count(members_, at) > 0) throw MustStore{at};
      return emit({.kind = Kind::kLoad,
                   .dtype = node.dtype,
                   .affine = address(at, index),
                   .guard = condition_of(guard),
                   .buffer = buffer_of({at})});
    }
    if (node.inputs.empty() || node.as<Reindex>()) return std::nullopt;
    const int scope = scope_of(terms_of(index));
    if (at != root_) {
      const int64_t trips = trips_of(scope);
      if (visits_[{at, scope}]++ * cost_of(at) > kRepeatedCost ||
          (trips > 4 * node.elements() && trips > 4096 && cost_of(at) > kBroadcastCost) ||
          std::ssize(nest_.code) > kMostInstructions) {
        throw MustStore{at};
      }
    }
    if (node.as<Gather>()) return gather(node, index, guard);
    if (!node.as<Reduce>() && !node.as<Scatter>()) return std::nullopt;
    // One task would have all the work around a reduction that has few results.
    const bool starves =
        trips_of(scope) < 8 && !nest_.domain.empty() && trips_of(nest_.domain.back()) > 1 << 15;
    if (guard != kNone || starves) throw MustStore{at};
    require_own_loops(at, index);
    return node.as<Reduce>() ? reduce(node, index, scope) : scatter(at, index, scope);
  }

  [[nodiscard]] bool is_loaded(int at) const {
    if (!is_stored_[at] || at == root_) return false;
    return nodes_[at].is_pinned || std::ranges::count(members_, at) == 0;
  }

  [[nodiscard]] int64_t trips_of(int scope) const {
    return scope == kNone ? 1 : nest_.loops.at(scope).extent * trips_of(nest_.code[scope].scope);
  }

  int64_t cost_of(int at) {
    if (const auto found = costs_.find(at); found != costs_.end()) return found->second;
    const TensorNode& node = nodes_[at];
    if (node.as<Constant>()) return 0;
    if (is_loaded(at) || node.as<Reduce>() || node.as<Scatter>()) return 1;
    int64_t cost = node.as<Map>()       ? traits_of(node.as<Map>()->function).cost
                   : node.as<Reindex>() ? 0
                                        : 1;
    for (const int input : node.inputs) {
      // What is the same along a row is computed outside it.
      const auto* repeated = nodes_[input].as<Reindex>();
      const bool is_shared =
          repeated && nodes_[nodes_[input].inputs[0]].elements() * 4 < node.elements();
      cost += is_shared ? 1 : cost_of(input);
    }
    return costs_[at] = std::min<int64_t>(cost, 1 << 20);
  }

  /// Throws unless the loops around an index are the domain's, and it changes with each of them.
  void require_own_loops(int at, const Index& index) const {
    std::set<int> axes;
    for (const int term : terms_of(index)) {
      const auto loop = std::ranges::find(nest_.domain, term);
      if (loop == nest_.domain.end()) throw MustStore{at};
      axes.insert(order_[loop - nest_.domain.begin()]);
    }
    if (std::ssize(axes) != depth_of(scope_of(terms_of(index)))) throw Misplaced{at, axes};
  }

  int gather(const TensorNode& node, const Index& index, int guard) {
    Index source;
    for (const int64_t extent : nodes_[node.inputs[0]].shape) {
      const int coordinate = element(node.inputs[source.size() + 1], index, guard);
      if (const Instruction& known = nest_.code[coordinate]; known.kind == Kind::kIndex) {
        const Range range = range_of(known.affine, kNone);
        if (range.least >= 0 && range.most < extent) {
          source.push_back(known.affine);
          continue;
        }
      }
      source.push_back(affine_of(emit({.kind = Kind::kChecked,
                                       .operands = {coordinate},
                                       .guard = condition_of(guard),
                                       .extent = extent})));
    }
    return element(node.inputs[0], source, kNone);
  }

  int reduce(const TensorNode& node, Index index, int scope) {
    const Reduce& op = *node.as<Reduce>();
    Instruction sum{.kind = Kind::kReduce,
                    .dtype = node.dtype,
                    .operands = {kNone},
                    .function = op.function,
                    .scope = scope};
    for (const int axis : op.axes) {
      Loop loop{.extent = nodes_[node.inputs[0]].shape[axis], .is_reduction = true};
      Affine place;
      if (op.chunk > 0 && axis == op.axes[0]) {
        loop.chunk = emit({.kind = Kind::kIndex, .affine = index[axis]});
        loop.total = std::exchange(loop.extent, op.chunk);
        place.add(index[axis], op.chunk);
      }
      sum.operands.push_back(scope = open_loop(scope, loop));
      place.add(affine_of(scope), 1);
      index[axis] = place;
    }
    sum.operands[0] = element(node.inputs[0], index, kNone);
    return emit(sum);
  }

  /// A sum over the edges that end in one row. Nothing is kept for an edge.
  int scatter(int at, Index index, int scope) {
    const TensorNode& node = nodes_[at];
    const Scatter& op = *node.as<Scatter>();
    const int64_t edges = nodes_[node.inputs[0]].shape[op.axis];
    const auto look_up = [&](Access::Part part, const Affine& place) {
      return emit({.kind = Kind::kLoad,
                   .dtype = DType::kI32,
                   .affine = place,
                   .buffer = buffer_of({at, part})});
    };
    const auto start = [&](int64_t ahead) {
      Affine row = index[op.axis];
      row.offset += ahead;
      if (!op.has_starts) return look_up(Access::Part::kRowStarts, row);
      return emit({.kind = Kind::kChecked,
                   .operands = {element(node.inputs[1], {row}, kNone)},
                   .extent = edges + 1});
    };
    const int loop = open_loop(
        scope, {.extent = edges / node.shape[op.axis] + 1, .is_reduction = true, .total = edges},
        {start(0), start(1)});
    index[op.axis] =
        affine_of(op.has_starts ? loop : look_up(Access::Part::kEdges, affine_of(loop)));
    return emit({.kind = Kind::kReduce,
                 .dtype = node.dtype,
                 .operands = {element(node.inputs[0], index, kNone), loop},
                 .function = Function::kAdd,
                 .scope = scope});
  }

  const std::vector<bool>& is_stored_;
  const std::vector<int>& members_;
  std::vector<int> order_;
  int root_ = kNone;
  std::map<int, int64_t> costs_;
  std::map<std::pair<int, int>, int> visits_;  ///< Of a node in a scope.
};

/// Takes every shift modulo the grid. Both sides of a roll or of a circular pad then come to one
/// tap, and the choice between them vanishes.
class StencilSlicer : public Slicer {
 public:
  StencilSlicer(const TensorGraph& step, const Shape& grid)
      : Slicer(step.nodes(), grid, memory_order(grid, {})),
        fields_(static_cast<int>(step.results().size())) {
    point_.axes = memory_order(grid, {});
    point_.wraps.resize(point_.axes.size());
    for (int at = 0; at < std::ssize(nodes_); ++at) {
      if (nodes_[at].as<Input>()) buffer_of({at});
    }
    point_.alignments.resize(nest_.buffers.size());
    for (size_t field = 0; field < step.results().size(); ++field) {
      point_.alignments[field].assign(grid.size(), kNone);
      for (int axis = 0; axis < std::ssize(point_.axes); ++axis)
        point_.alignments[field][point_.axes[axis]] = axis;
    }
    for (const TensorResult& result : step.results())
      point_.values.push_back(element(result.node, place_of(result), kNone));
  }

  StencilPoint take() {
    point_.nest = take_nest({point_.values.begin(), point_.values.end()});
    return std::move(point_);
  }

 private:
  /// The stored node may have its axes in another order than the output, whose strides it has.
  [[nodiscard]] Index place_of(const TensorResult& result) const {
    Index index(result.strides.size());
    std::vector<int> axes = memory_order(nodes_[result.node].shape, result.strides);
    for (size_t i = 0; i < axes.size(); ++i) index[axes[i]] = affine_of(nest_.domain[i]);
    return index;
  }

  std::optional<int> intercept(int at, const Index& index, int guard) override {
    const TensorNode& node = nodes_[at];
    if (++visits_ > kMostVisits || std::ssize(nest_.code) > kMostInstructions)
      fail("it is too long");
    if (node.as<Reduce>() || node.as<Scatter>() || node.as<Gather>() || node.as<Iota>()) {
      fail("it reduces, gathers, scatters or counts");
    }
    if (!node.as<Input>()) return std::nullopt;
    const int buffer = buffer_of({at});
    if (buffer >= fields_ &&
        std::ranges::all_of(index, [](const Affine& place) { return place.terms.empty(); })) {
      return emit({.kind = Kind::kLoad,
                   .dtype = node.dtype,
                   .affine = address(at, index),
                   .buffer = buffer});
    }
    Shape shifts_of_tap(nest_.domain.size());
    std::vector<int>& alignment = point_.alignments[buffer];
    const bool is_first = alignment.empty();
    if (is_first) alignment.assign(node.rank(), kNone);
    for (const int axis : memory_order(node.shape, {})) {
      const Affine& place = index[axis];
      if (is_first && place.terms.size() == 1) {
        const int along = place.terms.begin()->first;
        if (std::ranges::count(alignment, along) == 0) alignment[axis] = along;
      }
      const int along = alignment[axis];
      if (along == kNone) fail("it reads a place that is not nearby");
      // On a border that is one place thick, a fixed place is a shift too.
      Affine shift = place;
      shift.add(affine_of(along), -1);
      const Range shifts = range_of(shift, kNone);
      const Range here = range_of(affine_of(along), guard);
      const bool is_fixed = place.terms.empty() && here.least == here.most;
      const int64_t size = nest_.loops.at(along).extent;
      const Range read = range_of(place, guard);
      if ((!is_fixed && shifts.least != shifts.most) || node.shape[axis] > size || read.least < 0 ||
          read.most >= node.shape[axis]) {
        fail("it reads a place that is not nearby");
      }
      const int64_t distance = is_fixed ? place.offset - here.least : shift.offset;
      shifts_of_tap[along] = ((distance + size / 2) % size + size) % size - size / 2;
      if (shifts_of_tap[along] != distance) point_.wraps[along] = true;
    }
    return emit({.kind = Kind::kTap,
                 .dtype = node.dtype,
                 .buffer = buffer,
                 .shift = std::move(shifts_of_tap)});
  }

  int fields_;
  StencilPoint point_;
  int visits_ = 0;
};

}  // namespace

std::variant<LoopNest, MustStore> lower_kernel(const std::vector<TensorNode>& nodes,
                                               const std::vector<bool>& is_stored,
                                               const std::vector<int>& members) {
  const TensorNode& largest =
      nodes[std::ranges::max(members, {}, [&](int member) { return nodes[member].elements(); })];
  std::vector<int> order = memory_order(largest.shape, largest.strides);
  for (bool may_reorder = true;; may_reorder = false) {
    try {
      return KernelSlicer(nodes, is_stored, members, largest.shape, order).run();
    } catch (const MustStore& needed) {
      return needed;
    } catch (const Misplaced& misplaced) {
      // Another order pays only if the reduction runs over the same elements as the kernel.
      const TensorNode& node = nodes[misplaced.node];
      const bool is_other =
          node.as<Scatter>() ||
          (node.as<Reduce>() && nodes[node.inputs[0]].elements() != largest.elements());
      if (!may_reorder || is_other) return MustStore{misplaced.node};
      std::ranges::stable_partition(order, [&](int axis) { return misplaced.axes.contains(axis); });
    }
  }
}

StencilPoint lower_stencil(const TensorGraph& step) {
  const auto first =
      std::ranges::find_if(step.nodes(), [](const TensorNode& node) { return node.as<Input>(); });
  return StencilSlicer(step, first->shape).take();
}

}  // namespace tare::gen
