// The launches that compute a graph on one kind of device, and the buffers between them.
#pragma once

#include <optional>
#include <vector>

#include "compiler/fused.h"
#include "kernels/matmul/matmul.h"

namespace tare {

struct Plan {
  /// Rows that values of one width and type take turns in. Nothing writes past that width, so the
  /// padding stays zero, as matmuls need it.
  struct Slot {
    int width;
    DType dtype;
    bool outputs_only;
    int rows_each = 1;

    bool operator==(const Slot&) const = default;
    [[nodiscard]] int64_t stride() const;
    /// Of all the rows of one item of a batch.
    [[nodiscard]] int64_t row_bytes() const { return rows_each * stride() * bytes_of(dtype); }
  };

  struct Launch {
    /// One node, or several independent NormRope nodes.
    std::vector<int> nodes;
    /// A norm that only this matmul reads, or only a router and its experts. Unless
    /// `fuses_prologue`, it is a launch of its own before the first of them.
    std::optional<int> prologue = {};
    /// The NormRope nodes that this matmul does, in the order of its columns.
    std::vector<int> epilogue = {};
    bool repeats_prologue = false;  ///< Whether an earlier launch has the same one.

    /// All of those, in an order in which they could run.
    [[nodiscard]] std::vector<int> members() const;
  };

  Plan(const Graph& graph, const dev::Device& device, bool fuses);

  /// Whether computing a launch's prologue in every core, on so many rows, moves fewer bytes than
  /// another launch and a stored result would cost. Prompts have kernels without one.
  [[nodiscard]] bool fuses_prologue(const Launch& launch, int rows, bool has_prompts) const;
  /// How many rows to run at once, so that no launch's rows outgrow the cache.
  [[nodiscard]] int piece_rows() const;
  /// The scratch for the low-rank updates of any one matrix.
  [[nodiscard]] int64_t update_bytes(int rows, int outputs) const;
  /// The bytes of that and of all slots.
  [[nodiscard]] int64_t slot_bytes(int rows, int outputs) const;

  dev::Costs costs;
  PlanNodes nodes;
  std::vector<Launch> launches;
  std::vector<Slot> slots;
  /// For each node. A view, a constant, a cache or a matmul with an epilogue has none: -1.
  std::vector<int> slot_of;
};

}  // namespace tare
