// Sparse kernels other than SpMM are programs, written once for a CPU's thread and a GPU's warp.
//
// A program has a pattern `a`, says how many sums of `scratch()` it needs, and is called with a
// worker and a Piece or, if its `Item` is that, a CutRow. A worker has:
//
//   Value, Sum                      The types of features and of their sums.
//   columns, scratch                Its own kChunk integers, and its own sums.
//   each(n, f), each(n, m, f)       Calls f(i) or f(i, j) for all of those, in any order.
//   dots(own, others, chunk, into)  into[entry][head] = own[head] . others[column][head]
//   add_weighted(weights, others, chunk, sums)
//                                   sums[head] += weights[entry][head] * others[column][head]
//   exponentiate(values, n)
//   prefetch(a, begin, n, others, width)
//                                   Says that it will go on to gather for the entries after these.
#pragma once

#include <cfloat>

#include "kernels/sparse/pattern.h"

#ifdef __CUDACC__
#define TARE_WORKER __device__ __forceinline__
#else
#define TARE_WORKER inline
#endif

namespace tare::csr {

/// The entries that a worker takes at once. Nothing is ever stored for more of them.
constexpr int kChunk = 32;

/// Some entries' columns, and the heads of those rows that are wanted.
struct Chunk {
  const int* columns;
  int entries;
  int heads;
  int head_size;
};

template <class Sum>
constexpr Sum kLowest = static_cast<Sum>(sizeof(Sum) == 4 ? -FLT_MAX : -DBL_MAX);

/// Calls use(begin, entries) for each chunk of the piece, with its columns in the worker's.
template <class Worker, class Use>
TARE_WORKER void each_chunk(Worker& worker, const Pattern& a, const Piece& piece, const Use& use) {
  for (int begin = piece.begin; begin < piece.end; begin += kChunk) {
    const int entries = piece.end - begin < kChunk ? piece.end - begin : kChunk;
    worker.each(entries, [&](int entry) { worker.columns[entry] = a.column(begin + entry); });
    use(begin, entries);
  }
}

/// Writes a piece's sums, from column `first` on, to its row of `out` or to its slot.
template <class Worker>
TARE_WORKER void store_sums(Worker& worker, const typename Worker::Sum* sums, int count,
                            const Piece& piece, const Rows& out, const Rows& partial, int first) {
  using T = typename Worker::Value;
  if (piece.is_whole()) {
    T* to = out.row<T>(piece.row) + first;
    worker.each(count, [=](int i) { to[i] = from_sum<T>(sums[i]); });
  } else {
    auto* to = partial.row<SumOf<T>>(piece.slot) + first;
    worker.each(count, [=](int i) { to[i] = sums[i]; });
  }
}

}  // namespace tare::csr
