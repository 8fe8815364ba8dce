// The small programs, and the kernel that runs any program. See worker.h.
#pragma once

#include <variant>

#include "kernels/sparse/attention.h"
#include "kernels/sparse/spmm.h"

namespace tare::csr {

/// Finishes the cut rows of an SpMM, or of a backward pass.
struct MergeSums {
  using Item = CutRow;
  Pattern a;
  Aggregation aggregation;
  Rows partial;
  Rows out;

  [[nodiscard]] static int scratch() { return 0; }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const CutRow& cut) const {
    using Sum = typename Worker::Sum;
    using T = typename Worker::Value;
    const auto divisor = static_cast<Sum>(aggregation == Aggregation::kMean ? cut.size : 1);
    worker.each(out.width, [&](int i) {
      Sum sum = partial.row<Sum>(cut.first_slot)[i];
      for (int slot = cut.first_slot + 1; slot < cut.first_slot + cut.slots; ++slot) {
        const Sum part = partial.row<Sum>(slot)[i];
        sum = aggregation == Aggregation::kMax ? larger(sum, part) : sum + part;
      }
      out.row<T>(cut.row)[i] = from_sum<T>(sum / divisor);
    });
  }
};

/// Shares a maximum's gradient among the entries that tie for it. `ties` becomes those shares.
struct ShareAmongTies {
  using Item = Piece;
  Pattern a;
  Rows gradient;
  Rows ties;

  [[nodiscard]] static int scratch() { return 0; }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const Piece& piece) const {
    using Sum = typename Worker::Sum;
    const Sum* from = gradient.row<Sum>(piece.row);
    Sum* to = ties.row<Sum>(piece.row);
    worker.each(piece.is_first ? ties.width : 0, [=](int i) { to[i] = from[i] / to[i]; });
  }
};

/// out[position] = x[i] . y[j], for each entry (i, j).
struct Sddmm {
  using Item = Piece;
  Pattern a;
  Rows x;
  Rows y;
  void* out;

  [[nodiscard]] static int scratch() { return kChunk; }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const Piece& piece) const {
    using T = typename Worker::Value;
    each_chunk(worker, a, piece, [&](int begin, int entries) {
      worker.prefetch(a, begin, entries, y, y.width);
      worker.dots(x.row<T>(piece.row), y, {worker.columns, entries, 1, y.width}, worker.scratch);
      worker.each(entries, [&](int entry) {
        static_cast<T*>(out)[a.position(begin + entry)] = from_sum<T>(worker.scratch[entry]);
      });
    });
  }
};

using Program = std::variant<MergeSums, ShareAmongTies, Sddmm, Attend, MergeAttention,
                             AttendBackward<false>, AttendBackward<true>>;

struct ProgramCall {
  Program program;
  DType dtype;  ///< Of the features.
  int width;    ///< About how many values it gathers for an entry.
};

template <class Code>
constexpr bool kTakesPieces = std::is_same_v<typename Code::Item, Piece>;

}  // namespace tare::csr

namespace tare {

TARE_KERNEL(void, run_sparse_program, const csr::ProgramCall& call);

}  // namespace tare
