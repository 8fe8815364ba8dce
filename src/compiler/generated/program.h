// A graph's generated kernels on one device, and what TensorProgram and Stencil share.
#pragma once

#include <memory>

#include "compiler/generated/grouping.h"
#include "compiler/generated/slabs.h"
#include "compiler/generated/source.h"
#include "core/ending.h"
#include "tare/tensor_program.h"

namespace tare::gen {

/// The calling thread's own device of that kind, which now works where the executor says.
dev::Device& borrowed_device(Device kind, const Executor& executor);

/// Throws unless there are so many addresses, and the workspace if any is needed.
void require_operands(const TensorAddresses& operands, const TensorGraph& graph,
                      int64_t workspace_bytes);

/// Asks for huge pages under memory that is about to be written for the first time. The faults of
/// small ones would take longer than most kernels.
void prefer_huge_pages(const dev::Device& device, void* data, int64_t bytes);

/// What a Stencil compiles for that tiling. It needs no device.
Source stencil_source(const TensorGraph& step, const Target& target, const StencilTiling& tiling);

class Kernels {
 public:
  Kernels(const TensorGraph& graph, const dev::Device& device);

  [[nodiscard]] int64_t workspace_bytes() const { return plan_.workspace_bytes + decoded_bytes_; }
  void launch(dev::Device& device, const TensorAddresses& operands, const Executor& executor) const;

 private:
  /// A scatter's edges in the order of their rows, as 32-bit numbers.
  struct SortedEdges {
    uint64_t checksum;  ///< Of the index.
    Buffer row_starts;
    Buffer edges;
  };

  [[nodiscard]] std::byte* address(int node, const TensorAddresses& operands) const;
  [[nodiscard]] std::shared_ptr<const SortedEdges> sorted_edges(
      dev::Device& device, int scatter, const TensorAddresses& operands) const;

  /// Returns the address that the matrix's first row would have.
  [[nodiscard]] int64_t decode(int node, const Slab::Decoded& rows, const TensorAddresses& operands,
                               const Executor& executor) const;

  Grouping plan_;
  std::vector<std::vector<int64_t>> arguments_;
  std::vector<dev::GeneratedKernel> kernels_;
  std::vector<std::vector<Slab>> slabs_;
  int64_t decoded_bytes_ = 0;  ///< At the end of the workspace.
  mutable ForkSafeMutex sorting_;
  mutable std::map<int, std::shared_ptr<const SortedEdges>>
      sorted_;  ///< From each scatter's last run.
};

}  // namespace tare::gen
