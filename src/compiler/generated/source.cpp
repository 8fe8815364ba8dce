#include "compiler/generated/source.h"

#include <fmt/ranges.h>

#include <set>

#include "device/cpu.h"

namespace tare::gen {
namespace {

std::string_view register_type(DType dtype) {
  if (is_float(dtype)) return dtype == DType::kF64 ? "double" : "float";
  return dtype == DType::kI64 ? "i64" : "int";
}

std::string_view memory_type(DType dtype) {
  return is_half(dtype) ? "u16" : dtype == DType::kBool ? "u8" : register_type(dtype);
}

/// Applies the prelude's function `prefix` for a type that registers hold in another form.
std::string recoded(std::string_view prefix, DType dtype, const std::string& value) {
  if (!is_half(dtype) && dtype != DType::kBool) return value;
  const char* name = dtype == DType::kBool ? "bool" : dtype == DType::kF16 ? "f16" : "bf16";
  return fmt::format("{}_{}({})", prefix, name, value);
}

std::string identity_of(Function function, DType dtype) {
  const bool is_wide = bits_of(dtype) == 64;
  const char* largest = is_float(dtype) ? "same_bits<float>(0x7f800000)"
                        : is_wide       ? "0x7fffffffffffffff"
                                        : "0x7fffffff";
  std::string value = function == Function::kMultiply ? "1"
                      : function == Function::kAnd    ? "-1"
                                                      : "0";
  if (function == Function::kMin) value = largest;
  if (function == Function::kMax) value = fmt::format("-{} - 1", largest);
  return fmt::format("{}({})", register_type(dtype), value);
}

/// What kernels and stencils write alike.
class Writer {
 public:
  Writer(const LoopNest& nest, std::vector<int64_t>& arguments)
      : nest_(nest), arguments_(arguments) {}

 protected:
  using Kind = Instruction::Kind;
  /// A line with this is written for each vector of an unrolled loop, with that vector's number.
  static constexpr char kCopy = '@';

  template <class... Arguments>
  void line(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
    const std::string text = fmt::format(format, std::forward<Arguments>(arguments)...);
    if (text.starts_with('}')) --indent_;
    for (int copy = 0; copy < (text.find(kCopy) == std::string::npos ? 1 : copies_); ++copy) {
      std::string numbered = text;
      std::ranges::replace(numbered, kCopy, static_cast<char>('0' + copy));
      body_ += std::string(2 * indent_, ' ') + numbered + '\n';
    }
    if (text.ends_with('{')) ++indent_;
  }

  /// Passes a number as an argument, and returns its variable.
  std::string number(int64_t value) {
    head_ += fmt::format("  const i64 p{0} = a[{0}];\n", arguments_.size());
    arguments_.push_back(value);
    return fmt::format("p{}", arguments_.size() - 1);
  }

  [[nodiscard]] bool varies(int at) const { return nest_.vector_loop[at] != kNone; }

  /// What follows the prefix in the name of an instruction's variable.
  [[nodiscard]] std::string id(int at) const {
    const bool is_copied = varies(at) && nest_.loops.at(nest_.vector_loop[at]).unrolled > 1;
    return is_copied ? fmt::format("{}_{}", at, kCopy) : std::to_string(at);
  }

  [[nodiscard]] std::string operand(int at, bool as_vector) const {
    return fmt::format(fmt::runtime(as_vector && !varies(at) ? "splat(v{})" : "v{}"), id(at));
  }

  std::string constant(const Instruction& each) {
    return fmt::format("same_bits<{}>({}({}))", register_type(each.dtype),
                       bits_of(each.dtype) == 64 ? "i64" : "int", number(each.bits));
  }

  [[nodiscard]] std::string map(int at) const {
    const Instruction& each = nest_.code[at];
    std::vector<std::string> operands;
    operands.reserve(each.operands.size());
    for (const int used : each.operands) operands.push_back(operand(used, varies(at)));
    std::string value =
        fmt::format("{}({})", traits_of(each.function).name, fmt::join(operands, ", "));
    if (each.function == Function::kCopy) {
      if (each.dtype == DType::kBool) return fmt::format("truth({} != 0)", operands[0]);
      const bool is_boolean = nest_.code[each.operands[0]].dtype == DType::kBool;
      value = fmt::format("convert<{}>({}{})", register_type(each.dtype), operands[0],
                          is_boolean ? " & 1" : "");
    }
    return is_half(each.dtype) && each.function != Function::kSelect
               ? recoded("round", each.dtype, value)
               : value;
  }

  const LoopNest& nest_;
  std::vector<int64_t>& arguments_;
  std::string head_;
  std::string body_;
  size_t indent_ = 1;
  int copies_ = 1;
};

class KernelWriter : Writer {
 public:
  using Writer::Writer;

  std::string write() {
    std::map<int, DType> buffers;
    for (const Instruction& each : nest_.code) {
      if (each.buffer != kNone) buffers[each.buffer] = each.dtype;
    }
    for (const auto& [buffer, dtype] : buffers) {
      line("auto* const b{} = reinterpret_cast<{}*>(a[{}]);", buffer, memory_type(dtype),
           kFirstBuffer + buffer);
    }
    line("task += a[{}];", kFirstTaskArgument);
    for (auto at = nest_.domain.rbegin(); at != nest_.domain.rend(); ++at) {
      const Loop& loop = nest_.loops.at(*at);
      const std::string tile = number(loop.tile);
      const std::string tiles = number(ceil_div(loop.extent, loop.tile));
      line("const i64 first{0} = task % {1} * {2}, end{0} = least(first{0} + {2}, {3});", *at,
           tiles, tile, number(loop.extent));
      if (at + 1 != nest_.domain.rend()) line("task /= {};", tiles);
    }
    write_scope(kNone);
    return fmt::format(
        "static INLINE void run(const i64* a, i64 task, char*) {{\n{}{}}}\nKERNEL({}, false)\n",
        head_, body_, arguments_.size());
  }

 private:
  /// Stores come last, since they may overwrite what the others read.
  void write_scope(int scope) {
    const auto each_of = [&](const auto& write) {
      for (int at = 0; at < std::ssize(nest_.code); ++at) {
        if (nest_.code[at].scope == scope) write(at, nest_.code[at].kind);
      }
    };
    each_of([&](int at, Kind kind) {
      if (kind == Kind::kReduce) {
        write_reduction(at);
      } else if (kind != Kind::kLoop && kind != Kind::kStore && kind != Kind::kUnused) {
        line("const auto v{} = {};", id(at), value(at));
      }
    });
    each_of([&](int at, Kind kind) {
      if (kind != Kind::kLoop || nest_.loops.at(at).is_reduction) return;
      open(at);
      write_scope(at);
      close(at);
    });
    each_of([&](int at, Kind kind) {
      if (kind == Kind::kStore) write_store(at);
    });
  }

  void open(int at) {
    const Loop& loop = nest_.loops.at(at);
    if (loop.is_merged) return line("{{");
    const std::vector<int>& bounds = nest_.code[at].operands;
    std::string first = fmt::format("first{}", at);
    std::string end = fmt::format("end{}", at);
    if (!bounds.empty()) {
      first = operand(bounds[0], false);
      end = operand(bounds[1], false);
    } else if (loop.is_reduction) {
      first = "0";
      end = number(loop.extent);
      if (loop.chunk != kNone)
        end = fmt::format("least({0}, {1} - v{2} * {0})", end, number(loop.total), loop.chunk);
    }
    if (!varies(at)) return line("for (i64 v{0} = {1}; v{0} < {2}; ++v{0}) {{", at, first, end);
    copies_ = loop.unrolled;
    line("each_vector<{0}>({1}, {2}, [&](i64 v{3}, i64 left{3}) INLINED {{", copies_, first, end,
         at);
    if (copies_ > 1) {
      line("const i64 v{0} = v{1} + {2} * kLanes, left{0} = most(left{1} - {2} * kLanes, 0LL);",
           id(at), at, kCopy);
    }
  }

  void close(int at) { line("}}{}", varies(at) ? ");" : ""); }

  void write_reduction(int at) {
    const Instruction& each = nest_.code[at];
    const std::string_view function = traits_of(each.function).name;
    const int inner = each.operands.back();
    const bool has_lanes = varies(at) || varies(inner);
    const std::string sum = "sum" + id(at);
    line("auto {} = {}({});", sum, has_lanes ? "splat" : "",
         identity_of(each.function, each.dtype));
    for (size_t i = 1; i < each.operands.size(); ++i) {
      open(each.operands[i]);
      if (!nest_.code[inner].operands.empty()) write_prefetches(inner);
      write_scope(each.operands[i]);
    }
    const std::string next =
        fmt::format("{}({}, {})", function, sum, operand(each.operands[0], has_lanes));
    line("{} = {};", sum,
         varies(inner) ? fmt::format("keep_first(left{}, {}, {})", inner, next, sum) : next);
    for (size_t i = each.operands.size(); --i > 0;) close(each.operands[i]);
    if (!varies(inner)) return line("const auto v{} = {};", id(at), sum);
    line("const auto v{} = fold_lanes({}, [](auto a, auto b) {{ return {}(a, b); }});", at, sum,
         function);
  }

  /// An edge's loads form chains, such as its number, its source and that source's row. Each link
  /// is prefetched some edges before the next needs it. Edges run on into the next rows.
  void write_prefetches(int loop) {
    constexpr int kEdgesALink = 8;
    std::map<int, int> links = {{loop, 0}};  // The loads on the way to each instruction.
    int longest = 0;
    for (int at = loop + 1; at < std::ssize(nest_.code); ++at) {
      const Instruction& each = nest_.code[at];
      if (each.scope != loop) continue;
      for (const int used : each.used()) {
        if (links.contains(used)) links[at] = std::max(links[at], links[used]);
      }
      if (each.kind == Kind::kLoad) longest = std::max(longest, ++links[at]);
    }
    for (int link = 2; link <= longest; ++link) {
      line("if (const i64 ahead = v{} + {}; !kIsGpu && ahead < {}) {{", loop,
           kEdgesALink * (longest - link + 1), number(nest_.loops.at(loop).total));
      line("const i64 v{} = ahead;", loop);
      for (const auto& [at, loads] : links) {
        const Instruction& each = nest_.code[at];
        if (each.kind == Kind::kLoad && loads == link && !gathers(each.affine)) {
          line("prefetch(b{} + ({}));", each.buffer, in_first_lane(each.affine));
        } else if (at != loop && loads < link && !varies(at)) {
          line("const auto v{} = {};", at, value(at, true));
        }
      }
      line("}}");
    }
  }

  void write_store(int at) {
    const Instruction& each = nest_.code[at];
    const std::string to = fmt::format("b{} + ({})", each.buffer, in_first_lane(each.affine));
    const std::string stored = recoded("to", each.dtype, operand(each.operands[0], varies(at)));
    if (!varies(at)) return line("store_one({}, {});", to, stored);
    const int64_t stride = each.affine.factor_of(nest_.vector_loop[at]);
    if (stride == 1) return line("store({}, {}, {});", to, stored, mask(at));
    line("store_strided({}, {}, {}, {});", to, number(stride), stored, mask(at));
  }

  /// An edge that is only prefetched may belong to no row, and so fails no check.
  std::string value(int at, bool is_ahead = false) {
    const Instruction& each = nest_.code[at];
    switch (each.kind) {
      case Kind::kConstant:
        return constant(each);
      case Kind::kIndex:
        return place(at);
      case Kind::kWithin:
        if (const int64_t step = each.affine.factor_of(nest_.vector_loop[at]);
            varies(at) && !gathers(each.affine) && std::abs(step) < 1 << 20) {
          return fmt::format("within({}, {}, {})", in_first_lane(each.affine),
                             step == 1 ? "1" : number(step), number(each.extent));
        }
        return fmt::format("within({}, {})", place(at), number(each.extent));
      case Kind::kChecked:
        return fmt::format("checked({}, {}, {}, a[{}])", operand(each.operands[0], varies(at)),
                           number(each.extent), is_ahead ? "0" : mask(at), kFlagArgument);
      case Kind::kLoad:
        return recoded("from", each.dtype, load(at));
      default:
        return map(at);
    }
  }

  std::string load(int at) {
    const Instruction& each = nest_.code[at];
    if (gathers(each.affine))
      return fmt::format("load_each(b{}, {}, {})", each.buffer, place(at), mask(at));
    const std::string from = fmt::format("b{} + ({})", each.buffer, in_first_lane(each.affine));
    if (!varies(at))
      return fmt::format("load_one({}{})", from,
                         each.guard == kNone ? "" : ", " + operand(each.guard, false));
    const int64_t stride = each.affine.factor_of(nest_.vector_loop[at]);
    if (stride != 1) return fmt::format("load_strided({}, {}, {})", from, number(stride), mask(at));
    const int64_t ahead = prefetch_distance(at);
    if (ahead == 0) return fmt::format("load({}, {})", from, mask(at));
    return fmt::format("load_ahead({}, {}, {})", from, number(ahead), mask(at));
  }

  /// The elements from a vector's load to what the processor would not guess is read next, if any.
  [[nodiscard]] int64_t prefetch_distance(int at) const {
    const Instruction& load = nest_.code[at];
    const int own = nest_.vector_loop[at];
    if (load.scope != own && nest_.loops.at(load.scope).is_reduction) {
      // It goes down columns, and will come back for the next part of this row.
      const bool is_over_edges = !nest_.code[load.scope].operands.empty();
      return is_over_edges ? 0 : nest_.loops.at(own).unrolled * nest_.lanes;
    }
    // The last of several passes over a row finds it in the cache, and so fetches the next one.
    const auto turn = [&](int loop) {
      return nest_.loops.at(loop).is_reduction ? loop : INT32_MAX;
    };
    std::set<int> turns;
    for (int other = 0; other < std::ssize(nest_.code); ++other) {
      if (nest_.code[other].buffer == load.buffer && varies(other))
        turns.insert(turn(nest_.vector_loop[other]));
    }
    if (turns.size() < 2 || *turns.rbegin() != turn(own)) return 0;
    for (auto loop = nest_.domain.rbegin(); loop != nest_.domain.rend(); ++loop) {
      if (*loop != own) return load.affine.factor_of(*loop);
    }
    return 0;
  }

  [[nodiscard]] std::string mask(int at) const {
    const int guard = nest_.code[at].guard;
    const std::string lanes =
        fmt::format("first_lanes({})", varies(at) ? "left" + id(nest_.vector_loop[at]) : "1");
    return guard == kNone ? lanes : fmt::format("{} & mask_of(v{})", lanes, id(guard));
  }

  [[nodiscard]] bool is_gathered(int term) const {
    return varies(term) && nest_.code[term].kind != Kind::kLoop;
  }

  [[nodiscard]] bool gathers(const Affine& affine) const {
    return std::ranges::any_of(affine.terms,
                               [&](const auto& term) { return is_gathered(term.first); });
  }

  std::string times(const std::string& value, int64_t factor) {
    return factor == 1 ? value : fmt::format("{} * {}", value, number(factor));
  }

  /// Without its gathered terms.
  std::string in_first_lane(const Affine& affine) {
    std::vector<std::string> parts;
    if (affine.offset != 0) parts.push_back(number(affine.offset));
    for (const auto& [term, factor] : affine.terms) {
      if (!is_gathered(term)) parts.push_back(times(operand(term, false), factor));
    }
    return parts.empty() ? "0LL" : fmt::format("{}", fmt::join(parts, " + "));
  }

  /// The value of an instruction's affine, in each lane.
  std::string place(int at) {
    const Affine& affine = nest_.code[at].affine;
    std::string sum = in_first_lane(affine);
    for (const auto& [term, factor] : affine.terms) {
      if (varies(term))
        sum +=
            " + " + times(is_gathered(term) ? operand(term, true) : "lane_numbers<i64>()", factor);
    }
    return sum;
  }
};

class PointWriter : Writer {
 public:
  using Writer::Writer;

  std::string write(const StencilPoint& point, const std::vector<int>& sources,
                    const std::vector<int>& axes) {
    const size_t inputs = arguments_.size() - nest_.buffers.size();
    std::string uniforms;
    indent_ = 2;
    for (int at = 0; at < std::ssize(nest_.code); ++at) {
      const Instruction& each = nest_.code[at];
      const std::string_view type = register_type(each.dtype);
      if (each.kind == Kind::kConstant) {
        uniforms += fmt::format("  const {} v{} = {};\n", type, at, constant(each));
      } else if (each.kind == Kind::kLoad) {
        const std::string stored =
            fmt::format("reinterpret_cast<const {}*>(a[{}])[{}]", memory_type(each.dtype),
                        inputs + each.buffer, number(each.affine.offset));
        uniforms +=
            fmt::format("  const {} v{} = {};\n", type, at, recoded("from", each.dtype, stored));
      } else if (each.kind == Kind::kTap) {
        line("const auto v{} = {};", at, tap(each, sources[each.buffer], axes));
      } else if (each.kind == Kind::kWithin) {
        const auto [loop, step] = *each.affine.terms.begin();
        const std::string test = fmt::format(
            "within(int({}) + {} * {}, {})", number(each.affine.offset), "zyx"[axes[loop]],
            step == 1 ? "1" : fmt::format("int({})", number(step)), number(each.extent));
        const int in_middle = holds_at(each, nest_.loops.at(loop).extent / 2) ? -1 : 0;
        line("const auto v{} = IsInterior ? {}({}) : {};", at, varies(at) ? "splat" : "int",
             in_middle, test);
      } else if (each.kind == Kind::kMap) {
        line("const auto v{} = {};", at, map(at));
      }
    }
    for (size_t field = 0; field < point.values.size(); ++field)
      line("out[{}] = {};", field, operand(point.values[field], true));
    return fmt::format(
        "  const i64* const a;\n{}{}\n  INLINE explicit Step(const i64* arguments) : a(arguments) "
        "{{}}\n\n"
        "  template <bool IsInterior, class Planes>\n"
        "  INLINE void update(const Planes& planes, int k, i64 at, int pitch, int z, int y,\n"
        "                     V<int> x, V<T>* out) const {{\n{}  }}\n",
        head_, uniforms, body_);
  }

 private:
  static std::string tap(const Instruction& each, int source, const std::vector<int>& axes) {
    std::array<int64_t, 3> shift{};
    for (size_t loop = 0; loop < axes.size(); ++loop) shift.at(axes[loop]) = each.shift[loop];
    const std::string value = fmt::format("load_shifted<{}>(planes[{}][k + {}] + at + {} * pitch)",
                                          shift[2], source, shift[0], shift[1]);
    return each.dtype == DType::kBool ? fmt::format("truth({} != 0)", value) : value;
  }
};

}  // namespace

Target target_for(Device device) {
  if (device == Device::kCuda) return {.is_gpu = true};
  return {.vector_bytes = dev::vector_bytes()};
}

std::string Source::whole(const Target& target) const {
  return fmt::format("constexpr int kLanes = {};\n{}{}{}{}{}", lanes, prelude::base,
                     target.is_gpu ? prelude::cuda : prelude::cpu, prelude::functions,
                     is_stencil ? prelude::wavefront : "", text);
}

Source write_kernel(const LoopNest& nest) {
  Source source{.lanes = nest.lanes,
                .arguments = std::vector<int64_t>(kFirstBuffer + nest.buffers.size())};
  source.arguments[0] = nest.tasks();
  source.text = KernelWriter(nest, source.arguments).write();
  return source;
}

std::string write_point(const StencilPoint& point, const std::vector<int>& sources,
                        const std::vector<int>& axes, std::vector<int64_t>& arguments) {
  return PointWriter(point.nest, arguments).write(point, sources, axes);
}

std::string describe_work(const LoopNest& nest) {
  std::vector<std::string> words;
  for (const Instruction& each : nest.code) {
    std::string word =
        each.function == Function::kCopy ? "" : std::string(traits_of(each.function).name);
    if (each.kind == Instruction::Kind::kChecked) word = "gather";
    if (each.kind == Instruction::Kind::kReduce) {
      word = nest.code[each.operands.back()].operands.empty() ? fmt::format("reduce by {}", word)
                                                              : "scatter-add";
    }
    std::ranges::replace(word, '_', ' ');
    if (!word.empty() && std::ranges::count(words, word) == 0) words.push_back(word);
  }
  return words.empty() ? "copy" : fmt::format("{}", fmt::join(words, ", "));
}

}  // namespace tare::gen
