// The host's side of a stencil. The prelude's Wavefront is the device's.
#include <fmt/ranges.h>

#include <set>
#include <sstream>

#include "compiler/generated/program.h"
#include "compiler/generated/tiling.h"
#include "compiler/race.h"
#include "core/error.h"
#include "core/files/cache.h"

namespace tare {
namespace gen {
namespace {

constexpr int64_t kMostReach = 16;
constexpr int64_t kMostExtent = 1 << 30;
// The sizes of the prelude's Pass, in arguments.
constexpr size_t kPassHead = 19;
constexpr size_t kSourceWords = 8;

/// A step, as taps of arrays that lie along the grid.
class StencilPlan {
 public:
  StencilPlan(const TensorGraph& step, const Target& target) : graph(step), target_(target) {
    for (const TensorNode& node : step.nodes()) {
      if (node.is_packed()) fail("it reads a packed matrix");
      if (node.as<Input>()) inputs_.push_back(node);
    }
    require_fields();
    point_ = lower_stencil(step);
    axes_ = point_.axes.size() == 3   ? std::vector{0, 1, 2}
            : point_.axes.size() == 2 ? std::vector{0, 2}
                                      : std::vector{2};
    for (size_t loop = 0; loop < axes_.size(); ++loop) {
      shape.extent.at(axes_[loop]) = inputs_[0].shape[point_.axes[loop]];
      shape.wraps.at(axes_[loop]) = point_.wraps[loop];
    }
    mark_vectors(point_.nest, {point_.nest.domain.back()});
    shape.element_bytes = bits_of(inputs_[0].dtype) / 8;
    shape.lanes = target.lanes(shape.element_bytes);
    shape.is_gpu = target.is_gpu;
    shape.fields = static_cast<int>(step.results().size());
    find_sources();
    measure_taps();
    constants_.resize(kPassHead + kSourceWords * sources_.size() + shape.fields + inputs_.size());
    std::vector<int> source_of(inputs_.size());
    for (int source = 0; source < std::ssize(sources_); ++source)
      source_of[sources_[source]] = source;
    point_text_ = write_point(point_, source_of, axes_, constants_);
  }

  [[nodiscard]] int64_t field_bytes() const { return round_up(inputs_[0].bytes(), 256); }
  [[nodiscard]] std::string work() const { return describe_work(point_.nest); }

  [[nodiscard]] Source source(const StencilTiling& tiling) const {
    const Rings rings(shape, tiling);
    const auto table = [](const char* name, const auto& values) {
      return fmt::format(
          "  static constexpr int {}(int i) {{ constexpr int kAll[] = {{{}}}; return kAll[i]; }}\n",
          name, fmt::join(values, ", "));
    };
    std::vector<int> ranks;
    ranks.reserve(remembers_.size());
    for (int computed = 0; const int other : remembers_)
      ranks.push_back(other == kNone ? computed++ : 0);
    const bool has_rows = axes_.size() == 3;
    const std::string text = fmt::format(
        "struct Step {{\n  using T = {};\n"
        "  static constexpr int kFields = {}, kComputed = {}, kSources = {};\n"
        "  static constexpr int kPlanes = {}, kTurns = {}, kPitch = {};\n"
        "  static constexpr bool kHasRows = {}, kHasBooleans = {};\n{}{}{}{}\n{}}};\n"
        "static INLINE void run(const i64* a, i64 task, char* scratch) {{\n"
        "  Wavefront<Step>(a, task, scratch).run();\n}}\nKERNEL({}, true)\n",
        shape.element_bytes == 4 ? "float" : "double", shape.fields, shape.computed,
        sources_.size(), tiling.planes, shape.turns, has_rows && !shape.is_gpu ? rings.pitch : 0,
        has_rows, std::ranges::count(inputs_, DType::kBool, &TensorNode::dtype) > 0,
        table("reach", shape.reach), table("wraps", shape.wraps), table("remembers", remembers_),
        table("rank", ranks), point_text_, constants_.size());
    return {text, shape.lanes, true};
  }

  /// Passes write to the outputs and to the workspace in turn, so that the last has the outputs.
  [[nodiscard]] Launch launch(dev::Device& device, const TensorAddresses& operands, int64_t steps,
                              const StencilTiling& tiling) const {
    const Rings rings(shape, tiling);
    if (rings.bytes > scratch_limit(device) || shape.tasks(tiling) > INT32_MAX) {
      fail("a tiling needs {} of fast memory, and {} tasks", describe_bytes(rings.bytes),
           shape.tasks(tiling));
    }
    const dev::GeneratedKernel kernel =
        dev::load_kernels(device, {source(tiling).whole(target_)})[0];
    return [=, this, &device] {
      std::vector<void*> inputs = operands.inputs;
      for (int64_t left = steps, passes = ceil_div(steps, tiling.steps); passes > 0; --passes) {
        std::vector<void*> outputs = operands.outputs;
        for (int field = 0; field < shape.fields; ++field) {
          if (passes % 2 == 0)
            outputs[field] = static_cast<std::byte*>(operands.workspace) + field * field_bytes();
          prefer_huge_pages(device, outputs[field], inputs_[0].bytes());
        }
        const int64_t now = ceil_div(left, passes);
        const bool is_large = shape.fields * field_bytes() > device.costs().cache_bytes / 2;
        kernel(device, arguments(tiling, now, inputs, left == steps, outputs, is_large),
               rings.bytes);
        std::ranges::copy(outputs, inputs.begin());
        left -= now;
      }
    };
  }

  TensorGraph graph;
  StencilShape shape;

 private:
  void require_fields() const {
    const std::vector<TensorResult>& results = graph.results();
    if (results.empty() || results.size() > inputs_.size())
      fail("its outputs are not its first inputs");
    const TensorNode& first = inputs_[0];
    for (size_t field = 0; field < results.size(); ++field) {
      const TensorNode& result = graph.nodes()[results[field].node];
      Shape sides;
      for (const int axis : memory_order(result.shape, results[field].strides))
        sides.push_back(result.shape[axis]);
      Shape expected = first.shape;
      std::erase(expected, 1);
      if (inputs_[field].shape != first.shape || sides != expected || results[field].input >= 0 ||
          inputs_[field].dtype != first.dtype || result.dtype != first.dtype) {
        fail("its fields and its outputs differ in shape or type");
      }
    }
    const size_t rank = memory_order(first.shape, {}).size();
    if (first.elements() == 0 || rank < 1 || rank > 3 ||
        std::ranges::max(first.shape) > kMostExtent) {
      fail("its fields do not have one to three axes longer than 1, of at most 2^30 places");
    }
    if (first.dtype != DType::kF32 && first.dtype != DType::kF64)
      fail("its fields are neither F32 nor F64");
  }

  void find_sources() {
    for (int input = 0; input < std::ssize(inputs_); ++input) {
      if (point_.alignments[input].empty()) continue;
      if (inputs_[input].dtype != inputs_[0].dtype && inputs_[input].dtype != DType::kBool) {
        fail("a coefficient is neither boolean nor of the fields' type");
      }
      sources_.push_back(input);
    }
    shape.coefficients = static_cast<int>(sources_.size()) - shape.fields;
    const auto copied_by = [&](int value) {
      const Instruction& tap = point_.nest.code[value];
      const bool is_copy = tap.kind == Instruction::Kind::kTap && tap.buffer < shape.fields &&
                           tap.shift == Shape(axes_.size());
      return is_copy ? tap.buffer : kNone;
    };
    for (const int value : point_.values) {
      const int other = copied_by(value);
      const bool remembers = other != kNone && copied_by(point_.values[other]) == kNone &&
                             std::ranges::count(remembers_, other) == 0;
      remembers_.push_back(remembers ? other : kNone);
    }
    shape.computed = static_cast<int>(std::ranges::count(remembers_, kNone));
  }

  /// The interior is the box around the grid's middle in which no test of a border changes.
  void narrow_interior(const Instruction& within) {
    if (within.affine.terms.size() != 1) fail("a border does not follow an axis");
    const auto [loop, step] = *within.affine.terms.begin();
    const int axis = axes_[loop];
    const int64_t middle = shape.extent.at(axis) / 2;
    int64_t& low = interior_low_.at(axis);
    int64_t& high = interior_high_.at(axis);
    low = std::max<int64_t>(low, 0);
    high = std::min(high, shape.extent.at(axis));
    for (const int64_t bound : {int64_t{0}, within.extent}) {
      const int64_t near = (bound - within.affine.offset) / step;
      for (const int64_t place : {near - 1, near, near + 1}) {
        if (holds_at(within, place) == holds_at(within, place - 1)) continue;
        if (place <= middle) low = std::max(low, place);
        if (place > middle) high = std::min(high, place);
      }
    }
  }

  void measure_taps() {
    std::set<std::pair<int, int64_t>> planes;
    for (int at = 0; at < std::ssize(point_.nest.code); ++at) {
      const Instruction& each = point_.nest.code[at];
      if (each.kind == Instruction::Kind::kWithin) narrow_interior(each);
      if (point_.nest.vector_loop[at] != kNone) {
        if (bits_of(each.dtype) > 8 * shape.element_bytes && each.kind != Instruction::Kind::kLoop)
          fail("it computes in a wider type than its fields'");
        if (each.dtype != DType::kBool && each.function != Function::kSelect)
          shape.instructions += std::max(traits_of(each.function).cost, 1);
      }
      if (each.kind != Instruction::Kind::kTap) continue;
      for (size_t loop = 0; loop < axes_.size(); ++loop) {
        int64_t& reach = shape.reach.at(axes_[loop]);
        reach = std::max(reach, std::abs(each.shift[loop]));
        if (reach > kMostReach) fail("it reads more than {} places away", kMostReach);
      }
      const int64_t along_z = axes_[0] == 0 ? each.shift[0] : 0;
      planes.emplace(each.buffer, along_z);
      if (each.buffer < shape.fields && remembers_[each.buffer] != kNone &&
          each.shift != Shape(axes_.size())) {
        shape.turns = 3;
      }
    }
    if (axes_.size() == 3 && !shape.is_gpu && shape.computed == shape.fields) shape.turns = 1;
    shape.tapped_planes = static_cast<int>(planes.size());
  }

  [[nodiscard]] std::vector<int64_t> arguments(const StencilTiling& tiling, int64_t steps,
                                               const std::vector<void*>& inputs, bool is_first,
                                               const std::vector<void*>& outputs,
                                               bool is_large) const {
    const auto number = [](const void* address) { return reinterpret_cast<int64_t>(address); };
    const Rings rings(shape, tiling);
    const auto [depth, rows, columns] = shape.extent;
    const bool is_aligned =
        columns % shape.lanes == 0 &&
        std::ranges::all_of(outputs, [&](void* each) { return number(each) % 64 == 0; });
    std::vector<int64_t> all = {shape.tasks(tiling),   depth,       rows,           columns,
                                tiling.depth,          tiling.rows, tiling.columns, steps,
                                rings.pitch,           rings.plane, rings.margin,   rings.depth,
                                is_large && is_aligned};
    for (const Triple& corner : {interior_low_, interior_high_})
      all.insert(all.end(), corner.begin(), corner.end());
    for (const int input : sources_) {
      const TensorNode& node = inputs_[input];
      const Shape strides =
          input < shape.fields && !is_first ? dense_strides(node.shape) : node.strides;
      Triple extent = shape.extent;
      Triple stride = {};
      for (const int axis : memory_order(node.shape, {})) {
        const int along = axes_[point_.alignments[input][axis]];
        extent.at(along) = node.shape[axis];
        stride.at(along) = strides[axis];
      }
      all.insert(all.end(), {number(inputs[input]), node.dtype == DType::kBool, extent[0],
                             extent[1], extent[2], stride[0], stride[1], stride[2]});
    }
    std::ranges::transform(outputs, std::back_inserter(all), number);
    std::ranges::transform(inputs, std::back_inserter(all), number);
    all.insert(all.end(), constants_.begin() + std::ssize(all), constants_.end());
    return all;
  }

  Target target_;
  std::vector<TensorNode> inputs_;
  StencilPoint point_;
  std::vector<int> axes_;     ///< For each of the grid's own, its place among z, y and x.
  std::vector<int> sources_;  ///< The inputs that have taps.
  std::vector<int>
      remembers_;  ///< For each field, the computed one whose last value it takes, if any.
  std::vector<int64_t> constants_;  ///< The arguments, with only the last part filled in.
  std::string point_text_;
  Triple interior_low_ = {-kMostExtent, -kMostExtent, -kMostExtent};
  Triple interior_high_ = {INT32_MAX, INT32_MAX, INT32_MAX};
};

/// The settings that interact: steps with the tile's size, since both fill the cache, and the rest.
std::vector<std::function<std::vector<StencilTiling>(const StencilTiling&)>> tuning_groups(
    const StencilShape& shape, int64_t steps, int64_t limit) {
  struct Factors {
    double steps = 1, planes = 1, depth = 1, rows = 1, columns = 1;
  };
  const auto group = [=](const std::vector<Factors>& changes) {
    return [=](const StencilTiling& from) {
      const auto times = [](auto value, double by) {
        return static_cast<decltype(value)>(by > 1 ? std::ceil(value * by)
                                                   : std::floor(value * by));
      };
      std::vector<StencilTiling> neighbours;
      for (const Factors& by : changes) {
        const StencilTiling next =
            fitted({times(from.steps, by.steps), times(from.planes, by.planes),
                    times(from.depth, by.depth), times(from.rows, by.rows),
                    times(from.columns, by.columns)},
                   shape, steps);
        if (Rings(shape, next).bytes <= limit) neighbours.push_back(next);
      }
      return neighbours;
    };
  };
  return {group({{.steps = 1.5},
                 {.steps = 0.7},
                 {.steps = 2, .rows = 0.6},
                 {.steps = 2, .rows = 2},
                 {.steps = 0.5, .rows = 2}}),
          group({{.rows = 2},
                 {.rows = 1.35},
                 {.rows = 0.7},
                 {.columns = 2},
                 {.columns = 0.5},
                 {.rows = 2, .columns = 0.5}}),
          group({{.planes = 2}, {.planes = 0.5}, {.depth = 2}, {.depth = 0.5}})};
}

}  // namespace

Source stencil_source(const TensorGraph& step, const Target& target, const StencilTiling& tiling) {
  return StencilPlan(step, target).source(tiling);
}

}  // namespace gen

struct Stencil::State {
  State(const TensorGraph& step, Device kind) : plan(step, gen::target_for(kind)), device(kind) {}

  /// Where the tuner's choice is kept.
  [[nodiscard]] CacheEntry tuned(const dev::Device& on, int64_t steps) const {
    return {"tuning", fmt::format("{}\n{} by {}\n{}", on.model(), fmt::join(plan.shape.extent, "x"),
                                  std::bit_ceil<uint64_t>(std::min<int64_t>(steps, 256)),
                                  plan.source({1, 1, 1, 1, 1}).text)};
  }

  StencilTiling tiling(const dev::Device& on, int64_t steps) {
    if (steps < 1) fail("steps must be at least 1, but is {}", steps);
    const std::scoped_lock lock(mutex);
    StencilTiling& known = tilings[{steps, on.threads()}];
    if (known.steps > 0) return known;
    std::istringstream kept(tuned(on, steps).read().value_or(""));
    StencilTiling found;
    const bool is_tuned = static_cast<bool>(kept >> found.steps >> found.planes >> found.depth >>
                                            found.rows >> found.columns);
    return known =
               is_tuned ? fitted(found, plan.shape, steps) : predict_tiling(plan.shape, steps, on);
  }

  gen::StencilPlan plan;
  Device device;
  ForkSafeMutex mutex;
  std::map<std::pair<int64_t, int>, StencilTiling> tilings;  ///< By steps and threads.
};

std::string Stencil::objection(const TensorGraph& step) try {
  const gen::StencilPlan plan(step, {});
  return {};
} catch (const Error& why) {
  return why.what();
}

Stencil::Stencil(const TensorGraph& step, Device device) try
    : state_(std::make_unique<State>(step, device)) {
} catch (const Error& why) {
  fail(why.kind(), "the step is no stencil: {}", why.what());
}

Stencil::Stencil(Stencil&&) noexcept = default;
Stencil::~Stencil() = default;

int64_t Stencil::workspace_bytes() const {
  return state_->plan.shape.fields * state_->plan.field_bytes();
}

void Stencil::run(const TensorAddresses& operands, int64_t steps, const Executor& executor,
                  const StencilTiling& tiling) const {
  gen::require_operands(operands, state_->plan.graph, workspace_bytes());
  dev::Device& device = gen::borrowed_device(state_->device, executor);
  const StencilTiling usual = state_->tiling(device, steps);
  state_->plan.launch(device, operands, steps,
                      tiling.steps > 0 ? fitted(tiling, state_->plan.shape, steps) : usual)();
}

void Stencil::tune(const TensorAddresses& operands, int64_t steps, const Executor& executor) const {
  const gen::StencilPlan& plan = state_->plan;
  run(operands, steps, executor);
  dev::Device& borrowed = gen::borrowed_device(state_->device, executor);
  borrowed.synchronize();
  // Timing records graphs, which a borrowed stream may not allow.
  const auto own =
      borrowed.is_gpu() ? dev::open_batch_invariant({.device = Device::kCuda}).device : nullptr;
  dev::Device& device = own ? *own : borrowed;
  const int64_t timed_steps = std::min<int64_t>(steps, 64);
  const auto best =
      search<StencilTiling>(device, predict_tiling(plan.shape, timed_steps, device),
                            gen::tuning_groups(plan.shape, timed_steps, gen::scratch_limit(device)),
                            [&](const StencilTiling& tiling) {
                              return plan.launch(device, operands, timed_steps, tiling);
                            });
  state_->tuned(device, steps)
      .write(fmt::format("{} {} {} {} {}", best.steps, best.planes, best.depth, best.rows,
                         best.columns));
  const std::scoped_lock lock(state_->mutex);
  state_->tilings.clear();
}

StencilReport Stencil::explain(int64_t steps, const Executor& executor) const {
  const gen::StencilPlan& plan = state_->plan;
  const StencilTiling tiling =
      state_->tiling(gen::borrowed_device(state_->device, executor), steps);
  const int64_t passes = ceil_div(steps, tiling.steps);
  return {tiling,
          passes,
          {plan.work(), passes * plan.shape.read_bytes(tiling), passes * workspace_bytes(),
           plan.source(tiling).text}};
}

}  // namespace tare
