// Attention over a sparse matrix's entries, which stores nothing for an entry. Scores, a running
// softmax and the weighted sum take one pass, and the backward pass computes the scores again.
#pragma once

#include <cmath>

#include "kernels/sparse/worker.h"

namespace tare::csr {

/// Row i attends to the columns j of its entries, in each head by itself.
struct AttentionInputs {
  Rows queries;
  Rows keys;
  Rows values;
  int heads = 1;
  /// A score is factor * q[i] . k[j] + bias. If it is additive, heads of q and k have one element,
  /// and it is q[i] + k[j] + bias, times the factor where that is not positive.
  bool is_additive = false;
  double factor = 1;
  Rows bias;  ///< Sums [positions, heads], or none.
  float dropout = 0;
  const int64_t* seed = nullptr;

  [[nodiscard]] TARE_HOST_DEVICE int key_size() const { return keys.width / heads; }
  [[nodiscard]] TARE_HOST_DEVICE int value_size() const { return values.width / heads; }

  /// The heads that a worker takes at once.
  [[nodiscard]] TARE_HOST_DEVICE int group() const {
    const int fitting = 1024 / (key_size() + value_size()) + 1;
    const int most = fitting < 8 ? fitting : 8;
    return heads < most ? heads : most;
  }

  /// What dropout multiplies a weight by. The backward pass draws the same.
  template <class Sum>
  [[nodiscard]] TARE_HOST_DEVICE Sum kept(int position, int head) const {
    const uint64_t bits = mix_bits(mix_bits(*seed) + uint64_t{1} * position * heads + head);
    return static_cast<float>(bits >> 40) * 0x1p-24F < dropout ? 0 : 1 / (1 - Sum{dropout});
  }
};

/// Of one row and head: a weight is exp(score - top) * inverse.
template <class Sum>
struct Softmax {
  Sum top;
  Sum inverse;  ///< Zero if there is nothing to attend to.

  TARE_HOST_DEVICE static Softmax* of(const Rows& all, int row) {
    return reinterpret_cast<Softmax*>(all.row<Sum>(row));
  }
};

/// A piece's entries with some of the heads. Its row is a key's if the pattern is transposed.
struct Scores {
  const AttentionInputs& in;
  const Pattern& a;
  bool is_transposed;
  int row;
  int first_head;
  int heads;

  [[nodiscard]] TARE_HOST_DEVICE Rows of_heads(const Rows& all, int head_size) const {
    return all.moved(first_head * head_size);
  }

  /// Fills scores [entries, heads] for the chunk from `begin` on.
  template <class Worker, class Sum>
  TARE_WORKER void compute(Worker& worker, int begin, int entries, Sum* scores) const {
    using T = typename Worker::Value;
    const T* own = of_heads(is_transposed ? in.keys : in.queries, in.key_size()).row<T>(row);
    const Rows others = of_heads(is_transposed ? in.queries : in.keys, in.key_size());
    const auto factor = static_cast<Sum>(in.factor);
    worker.prefetch(a, begin, entries, others, heads * in.key_size());
    if (in.is_additive) {
      worker.each(entries, heads, [&](int entry, int head) {
        scores[entry * heads + head] =
            to_sum(own[head]) + to_sum(others.row<T>(worker.columns[entry])[head]);
      });
    } else {
      worker.dots(own, others, {worker.columns, entries, heads, in.key_size()}, scores);
      worker.each(entries * heads, [=](int i) { scores[i] *= factor; });
    }
    if (in.bias.data != nullptr) {
      worker.each(entries, heads, [&](int entry, int head) {
        scores[entry * heads + head] +=
            in.bias.row<Sum>(a.position(begin + entry))[first_head + head];
      });
    }
    if (in.is_additive) {
      worker.each(entries * heads, [=](int i) {
        // A bias of minus infinity masks an entry, whatever the slope.
        scores[i] *= scores[i] > 0 || scores[i] < kLowest<Sum> ? 1 : factor;
      });
    }
  }

  template <class Worker, class Sum>
  TARE_WORKER void drop(Worker& worker, int begin, int entries, Sum* weights) const {
    if (in.dropout == 0) return;
    worker.each(entries, heads, [&](int entry, int head) {
      weights[entry * heads + head] *= in.kept<Sum>(a.position(begin + entry), first_head + head);
    });
  }
};

/// Calls use(scores) for each group of heads.
template <class Use>
TARE_WORKER void each_group(const AttentionInputs& in, const Pattern& a, bool is_transposed,
                            int row, const Use& use) {
  const int group = in.group();
  for (int first = 0; first < in.heads; first += group) {
    use(Scores{in, a, is_transposed, row, first,
               in.heads - first < group ? in.heads - first : group});
  }
}

struct Attend {
  using Item = Piece;
  Pattern a;
  AttentionInputs in;
  Rows out;
  Rows softmax;          ///< A Softmax for each row and head.
  Rows partial;          ///< Each slot's attention over its own entries,
  Rows partial_softmax;  ///< and its Softmax.

  [[nodiscard]] int scratch() const { return in.group() * (kChunk + in.value_size() + 3); }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const Piece& piece) const {
    using Sum = typename Worker::Sum;
    const int size = in.value_size();
    each_group(in, a, false, piece.row, [&](const Scores& scores) {
      const int heads = scores.heads;
      const Rows values = scores.of_heads(in.values, size);
      Sum* sums = worker.scratch;
      Sum* tops = sums + heads * size;
      Sum* totals = tops + heads;
      Sum* decays = totals + heads;  // The weights follow, to be exponentiated with these.
      Sum* weights = decays + heads;
      worker.each(heads * size, [=](int i) { sums[i] = 0; });
      worker.each(heads, [=](int head) { tops[head] = kLowest<Sum>, totals[head] = 0; });
      each_chunk(worker, a, piece, [&](int begin, int entries) {
        worker.prefetch(a, begin, entries, values, heads * size);
        scores.compute(worker, begin, entries, weights);
        worker.each(heads, [=](int head) {
          Sum top = tops[head];
          for (int i = head; i < entries * heads; i += heads)
            top = weights[i] > top ? weights[i] : top;
          for (int i = head; i < entries * heads; i += heads) weights[i] -= top;
          decays[head] = tops[head] - top;
          tops[head] = top;
        });
        worker.exponentiate(decays, (1 + entries) * heads);
        worker.each(heads, [=](int head) {
          Sum total = totals[head] * decays[head];
          for (int i = head; i < entries * heads; i += heads) total += weights[i];
          totals[head] = total;
        });
        if (begin > piece.begin) {
          worker.each(heads, size, [=](int head, int i) { sums[head * size + i] *= decays[head]; });
        }
        scores.drop(worker, begin, entries, weights);
        worker.add_weighted(weights, values, {worker.columns, entries, heads, size}, sums);
      });
      auto* state = piece.is_whole() ? Softmax<Sum>::of(softmax, piece.row)
                                     : Softmax<Sum>::of(partial_softmax, piece.slot);
      worker.each(heads, [&](int head) {
        totals[head] = totals[head] == 0 ? 0 : 1 / totals[head];
        state[scores.first_head + head] = {tops[head], totals[head]};
      });
      worker.each(heads, size, [=](int head, int i) { sums[head * size + i] *= totals[head]; });
      store_sums(worker, sums, heads * size, piece, out, partial, scores.first_head * size);
    });
  }
};

/// Finishes the cut rows of Attend.
struct MergeAttention {
  using Item = CutRow;
  Pattern a;
  Attend attend;

  [[nodiscard]] static int scratch() { return 0; }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const CutRow& cut) const {
    using Sum = typename Worker::Sum;
    using T = typename Worker::Value;
    const int heads = attend.in.heads;
    const int size = attend.in.value_size();
    Softmax<Sum>* whole = Softmax<Sum>::of(attend.softmax, cut.row);
    const auto part = [&](int slot, int head) -> Softmax<Sum>& {
      return Softmax<Sum>::of(attend.partial_softmax, cut.first_slot + slot)[head];
    };
    worker.each(heads, [&](int head) {
      Sum top = kLowest<Sum>;
      for (int slot = 0; slot < cut.slots; ++slot) top = larger(top, part(slot, head).top);
      whole[head].top = top;
    });
    // A part's top gives way to its weight.
    worker.each(cut.slots, heads, [&](int slot, int head) {
      auto& [top, inverse] = part(slot, head);
      top = inverse == 0 ? 0 : std::exp(top - whole[head].top) / inverse;
    });
    worker.each(heads, [&](int head) {
      Sum total = 0;
      for (int slot = 0; slot < cut.slots; ++slot) total += part(slot, head).top;
      whole[head].inverse = total == 0 ? 0 : 1 / total;
    });
    worker.each(heads, size, [&](int head, int i) {
      Sum sum = 0;
      for (int slot = 0; slot < cut.slots; ++slot) {
        sum +=
            part(slot, head).top * attend.partial.row<Sum>(cut.first_slot + slot)[head * size + i];
      }
      attend.out.row<T>(cut.row)[head * size + i] = from_sum<T>(sum * whole[head].inverse);
    });
  }
};

/// One of the two backward passes. The first goes over the rows, for the gradients of the queries
/// and the bias. The second goes over the transposed pattern, for those of the keys and values.
template <bool IsTransposed>
struct AttendBackward {
  using Item = Piece;
  Pattern a;
  AttentionInputs in;
  Rows out;
  Rows softmax;
  Rows of_out;
  Rows expected;  ///< Sums [rows, heads] of out . of_out, which the first pass writes.
  Rows of_own;    ///< Of the queries, or of the keys.
  Rows partial_of_own;
  Rows of_values;
  Rows partial_of_values;
  Rows of_bias;  ///< Or none.

  [[nodiscard]] int scratch() const {
    return in.group() * (3 * kChunk + in.key_size() + in.value_size() + 1);
  }

  template <class Worker>
  TARE_WORKER void operator()(Worker& worker, const Piece& piece) const {
    each_group(in, a, IsTransposed, piece.row,
               [&](const Scores& scores) { take_group(worker, piece, scores); });
  }

 private:
  template <class Worker>
  TARE_WORKER void take_group(Worker& worker, const Piece& piece, const Scores& scores) const {
    using Sum = typename Worker::Sum;
    using T = typename Worker::Value;
    const int heads = scores.heads;
    const int first = scores.first_head;
    const int key_size = in.key_size();
    const int value_size = in.value_size();
    Sum* own_sums = worker.scratch;
    Sum* value_sums = own_sums + heads * key_size;
    Sum* row_expected = value_sums + heads * value_size;
    Sum* weights = row_expected + heads;
    Sum* slopes = weights + heads * kChunk;  // Of a score, in the sum that it is made from.
    Sum* gradients = slopes + heads * kChunk;
    const T* own = scores.of_heads(IsTransposed ? in.values : of_out, value_size).row<T>(piece.row);
    const Rows others = scores.of_heads(IsTransposed ? of_out : in.values, value_size);

    worker.each(heads * (key_size + (IsTransposed ? value_size : 0)),
                [=](int i) { own_sums[i] = 0; });
    if constexpr (!IsTransposed) {
      worker.each(1, [&](int) { worker.columns[0] = piece.row; });
      worker.dots(own, scores.of_heads(out, value_size), {worker.columns, 1, heads, value_size},
                  row_expected);
      worker.each(piece.is_first ? heads : 0, [&](int head) {
        expected.row<Sum>(piece.row)[first + head] = row_expected[head];
      });
    }
    each_chunk(worker, a, piece, [&](int begin, int entries) {
      const auto query_of = [&](int entry) {
        return IsTransposed ? worker.columns[entry] : piece.row;
      };
      const auto softmax_of = [&](int entry, int head) {
        return Softmax<Sum>::of(softmax, query_of(entry))[first + head];
      };
      const auto factor = static_cast<Sum>(in.factor);
      const Chunk of_value_heads{worker.columns, entries, heads, value_size};
      worker.prefetch(a, begin, entries, others, heads * value_size);
      scores.compute(worker, begin, entries, weights);
      worker.each(entries, heads, [&](int entry, int head) {
        const int i = entry * heads + head;
        slopes[i] = in.is_additive && weights[i] <= 0 ? factor : 1;
        weights[i] -= softmax_of(entry, head).top;
      });
      worker.exponentiate(weights, entries * heads);
      worker.dots(own, others, of_value_heads, gradients);
      scores.drop(worker, begin, entries, gradients);
      worker.each(entries, heads, [&](int entry, int head) {
        const int i = entry * heads + head;
        const Sum mean =
            IsTransposed ? expected.row<Sum>(query_of(entry))[first + head] : row_expected[head];
        weights[i] *= softmax_of(entry, head).inverse;
        gradients[i] = weights[i] * (gradients[i] - mean) * slopes[i];
      });
      if constexpr (IsTransposed) {
        scores.drop(worker, begin, entries, weights);
        worker.add_weighted(weights, others, of_value_heads, value_sums);
      } else if (of_bias.data != nullptr) {
        worker.each(entries, heads, [&](int entry, int head) {
          of_bias.row<Sum>(a.position(begin + entry))[first + head] =
              gradients[entry * heads + head];
        });
      }
      if (in.is_additive) {
        worker.each(heads, [=](int head) {
          for (int i = head; i < entries * heads; i += heads) own_sums[head] += gradients[i];
        });
      } else {
        worker.each(entries * heads, [=](int i) { gradients[i] *= factor; });
        worker.add_weighted(gradients,
                            scores.of_heads(IsTransposed ? in.queries : in.keys, key_size),
                            {worker.columns, entries, heads, key_size}, own_sums);
      }
    });
    store_sums(worker, own_sums, heads * key_size, piece, of_own, partial_of_own, first * key_size);
    if constexpr (IsTransposed) {
      store_sums(worker, value_sums, heads * value_size, piece, of_values, partial_of_values,
                 first * value_size);
    }
  }
};

}  // namespace tare::csr
