// One kernel as a nest of loops. Lowering starts from the elements to be stored, and slices back
// through their producers until it meets values that are in memory.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "compiler/generated/nodes.h"

namespace tare::gen {

constexpr int kNone = -1;

/// A constant, plus multiples of the values of some instructions.
struct Affine {
  int64_t offset = 0;
  std::map<int, int64_t> terms = {};

  auto operator<=>(const Affine&) const = default;
  void add(const Affine& other, int64_t factor);
  [[nodiscard]] int64_t factor_of(int term) const;
};

struct Instruction {
  enum class Kind : uint8_t {
    kLoop,      ///< Its value is its counter. A loop over edges has its two bounds as operands.
    kConstant,  ///< With `bits`.
    kIndex,     ///< The value of `affine`.
    kWithin,    ///< Whether 0 <= affine < extent.
    kChecked,   ///< Its operand, if that is a place on an axis of `extent`. If not, the run fails.
    kLoad,      ///< From `affine` in `buffer`.
    kTap,       ///< In a stencil, from `buffer` at `shift` from the place that is computed.
    kStore,
    kMap,
    kReduce,  ///< Of its first operand, over the loops that are the others.
    kUnused,  ///< What is left of an instruction that nothing needs.
  };

  Kind kind;
  DType dtype = DType::kI64;
  std::vector<int> operands = {};
  Affine affine = {};
  int guard = kNone;  ///< Where this boolean is false, a load gives zero and a check passes.
  Function function = Function::kCopy;
  int64_t bits = 0;
  int64_t extent = 0;
  int buffer = kNone;
  Shape shift = {};
  int scope = kNone;  ///< The innermost loop around it.

  auto operator<=>(const Instruction&) const = default;
  /// Its operands, its guard and the terms of its affine.
  [[nodiscard]] std::vector<int> used() const;
};

struct Loop {
  int64_t extent = 1;  ///< Over edges, it is their average number.
  int depth = 0;
  bool is_reduction = false;
  bool is_merged = false;  ///< Into the loop inside it.
  /// If there is one, it is an instruction that counts chunks. The last chunk ends at `total`.
  int chunk = kNone;
  int64_t total = 0;  ///< Over edges, it is their number.
  int64_t tile = 0;   ///< The part of its extent that one task has.
  /// The vectors that one trip takes, so that they share the loops inside it: unroll-and-jam.
  int unrolled = 1;
};

/// Memory that a kernel uses: a node's value, or a part of the sorted edges of a Scatter node.
struct Access {
  enum class Part : uint8_t { kValue, kRowStarts, kEdges };

  int node;
  Part part = Part::kValue;

  auto operator<=>(const Access&) const = default;
};

struct LoopNest {
  std::vector<Instruction> code;  ///< Each comes after those that it uses.
  std::map<int, Loop> loops;      ///< By their instructions.
  std::vector<int> domain;        ///< The loops over what is stored, from the outermost.
  std::vector<Access> buffers;
  /// For each instruction, the loop along which it has a value in each lane, if there is one.
  std::vector<int> vector_loop;
  int lanes = 1;

  [[nodiscard]] bool encloses(int outer, int scope) const;
  [[nodiscard]] int64_t tasks() const;
};

/// What code is generated for.
struct Target {
  bool is_gpu = false;
  int vector_bytes = 16;  ///< On a GPU, a vector is a warp.

  [[nodiscard]] int lanes(int element_bytes) const {
    return is_gpu ? 32 : std::max(vector_bytes / element_bytes, 4);
  }
};

/// Lowering has met a node that would be computed too often, or in the wrong place, by its readers.
struct MustStore {
  int node;
};

/// A kernel that stores these nodes, whose shapes broadcast to one. It loads the other nodes that
/// `is_stored` marks, and computes the rest.
std::variant<LoopNest, MustStore> lower_kernel(const std::vector<TensorNode>& nodes,
                                               const std::vector<bool>& is_stored,
                                               const std::vector<int>& members);

struct StencilPoint {
  LoopNest nest;            ///< Its domain has the grid's axes, and its buffers are all inputs.
  std::vector<int> values;  ///< Of each field, one step later.
  std::vector<int> axes;    ///< Those of the fields that are longer than 1.
  std::vector<bool> wraps;  ///< For each of those, whether a tap goes round it.
  /// For each buffer, and each of its axes, the grid's axis that it runs along, if any.
  std::vector<std::vector<int>> alignments;
};

/// One place of a step, from taps of its inputs. Throws an Error that says why, if it has none.
StencilPoint lower_stencil(const TensorGraph& step);

/// Whether a kWithin of a stencil is true at that place of its axis.
inline bool holds_at(const Instruction& within, int64_t place) {
  const int64_t value = within.affine.offset + within.affine.terms.begin()->second * place;
  return value >= 0 && value < within.extent;
}

/// Merges loops, chooses those that run along vectors, and cuts the domain into tasks.
void schedule(LoopNest& nest, const Target& target);
/// Fills in `vector_loop`, given the loops that run along vectors.
void mark_vectors(LoopNest& nest, const std::vector<int>& along);

}  // namespace tare::gen
