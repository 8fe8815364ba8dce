// The product with a product-quantised KV page. Gathers are slow, so each target avoids them.
#if defined(TARE_KERNELS_ATTENTION_CPU_PQ_PRODUCT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ATTENTION_CPU_PQ_PRODUCT_INL_H
#undef TARE_KERNELS_ATTENTION_CPU_PQ_PRODUCT_INL_H
#else
#define TARE_KERNELS_ATTENTION_CPU_PQ_PRODUCT_INL_H
#endif

#include <array>
#include <cstring>

#include "kernels/attention/attention.h"
#include "kernels/matmul/cpu/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

struct PqTable;

/// An encoded head. While its words are read, those `ahead` bytes further on are fetched.
struct CodedHead : kv::Head {
  int64_t ahead;
  const PqTable* table;  ///< Of its book.
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3

/// A Codebook's first levels and its second ones. Each fills eight registers, and looking them up
/// there is several times as quick as gathering from memory.
struct PqTable {
  explicit PqTable(const kv::Codebook& book) {
    for (int i = 0; i < kv::Codebook::kCentroids; ++i) {
      levels[0][i] = static_cast<uint16_t>(book.centroids[i]);
      levels[1][i] = static_cast<uint16_t>(book.centroids[i] >> 16);
    }
  }

  /// The levels of one side for the low byte of each 16-bit lane.
  [[nodiscard]] HWY_INLINE Bytes look_up(int side, __m512i codes) const {
    const auto* table = reinterpret_cast<const __m512i*>(levels[side]);
    const __mmask32 odd = _mm512_test_epi16_mask(codes, _mm512_set1_epi16(64));
    const __mmask32 even = _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(64));
    // A permutation takes 64 entries, and leaves the codes in the lanes that it passes over.
    const auto among_128 = [&](const __m512i* from) TARE_SIMD_LAMBDA {
      const __m512i some = _mm512_mask2_permutex2var_epi16(from[0], codes, even, from[1]);
      return _mm512_mask2_permutex2var_epi16(from[2], some, odd, from[3]);
    };
    return {_mm512_mask_blend_epi16(_mm512_test_epi16_mask(codes, _mm512_set1_epi16(128)),
                                    among_128(table), among_128(table + 4))};
  }

  HWY_ALIGN uint16_t levels[2][kv::Codebook::kCentroids];
};

struct PqReader {
  const PqTable* table;
  const uint32_t* next;
  int64_t ahead;

  template <class Use>
  HWY_INLINE void read(int columns, const Use& use) {
    for (int column = 0; column < columns; column += 8, next += kPanelRows) {
      prefetch(next, ahead, 4 * kPanelRows);
      // Levels i and i + 4 of a word come out side by side.
      hn::Vec<hn::ScalableTag<uint32_t>> levels[4][kParts];
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
#pragma GCC unroll 2
        for (int part = 0; part < kParts; ++part) {
          auto& both = levels[i % 4][part];
          if (i < 4) {
            const __m512i words = _mm512_loadu_si512(next + int64_t{part} * kLanes);
            both = hn::BitCast(kWords,
                               table->look_up(i % 2, i < 2 ? words : _mm512_srli_epi16(words, 8)));
          }
          use(column + i, part,
              hn::BitCast(kFloats, i < 4 ? hn::ShiftLeft<16>(both)
                                         : hn::And(both, hn::Set(kWords, 0xffff0000))));
        }
      }
    }
  }
};

HWY_INLINE void add_levels(kv::Pq /*code*/, const CodedHead& head, Product product) {
  for (int first = 0; first < head.rows(); first += kPanelRows, product.sums += kPanelRows) {
    add_product(PqReader{head.table, head.word<kv::Pq>(first, 0), head.ahead}, head.columns(),
                product);
  }
}

#else

// A centroid is broadcast from memory, and meets the same two columns of several rows of x. So a
// vector holds a pair from each of these rows, and even and odd columns are summed apart.
constexpr int kPairRows = kLanes / 2;
constexpr hn::ScalableTag<double> kPairs;

struct PqTable {
  explicit PqTable(const kv::Codebook& book) {
    std::ranges::transform(book.centroids, centroids, kv::widen_pair);
  }

  [[nodiscard]] HWY_INLINE Floats splat_centroid(uint8_t code) const {
    return hn::BitCast(kFloats, hn::Set(kPairs, bit_cast<double>(centroids[code])));
  }

  alignas(8) kv::Pair centroids[kv::Codebook::kCentroids];
};

/// Of a square whose entries are pairs of floats.
HWY_INLINE void transpose_pairs(Floats (&square)[kPairRows]) {
  hn::Vec<hn::ScalableTag<double>> mixed[kPairRows];
#pragma GCC unroll 2
  for (int i = 0; i < kPairRows; i += 2) {
    const auto first = hn::BitCast(kPairs, square[i]);
    const auto second = hn::BitCast(kPairs, square[i + 1]);
    mixed[i] = hn::InterleaveLower(kPairs, first, second);
    mixed[i + 1] = hn::InterleaveUpper(kPairs, first, second);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kPairRows; ++i) {
    const auto low = mixed[i % 2];
    const auto high = mixed[kPairRows - 2 + i % 2];
    square[i] = hn::BitCast(kFloats, kPairRows == 2 ? low
                                     : i < 2        ? hn::ConcatLowerLower(kPairs, high, low)
                                                    : hn::ConcatUpperUpper(kPairs, high, low));
  }
}

/// Adds the sums of kLanes rows of the head, a vector each, to the product's first kPairRows rows.
HWY_INLINE void add_pair_sums(const Floats* sums, const Product& product, int first) {
  Floats square[kPairRows];
#pragma GCC unroll 4
  for (int i = 0; i < kPairRows; ++i, sums += 2) {
    square[i] = hn::Add(hn::OddEven(sums[1], sums[0]),
                        hn::Reverse2(kFloats, hn::OddEven(sums[0], sums[1])));
  }
  transpose_pairs(square);
#pragma GCC unroll 4
  for (int row = 0; row < kPairRows; ++row) {
    if (row == product.count) break;
    float* to = product.sums + row * product.sums_stride + first;
    store(hn::Add(load(to), square[row]), to);
  }
}

/// Adds as many of the product's rows as so many vectors hold.
template <int Vectors>
HWY_NOINLINE void add_centroids(const CodedHead& head, const Product& product) {
  const int pairs = head.columns() / 2;
  Floats x[kMaxHeadSize / 2][Vectors];
  for (int vector = 0; vector < Vectors; ++vector) {
    for (int pair = 0; pair < pairs; pair += kPairRows) {
      Floats square[kPairRows];
#pragma GCC unroll 4
      for (int i = 0; i < kPairRows; ++i) {
        square[i] =
            load(product.from(std::min(vector * kPairRows + i, product.count - 1), 2 * pair).x);
      }
      transpose_pairs(square);
#pragma GCC unroll 4
      for (int i = 0; i < kPairRows; ++i) x[pair + i][vector] = square[i];
    }
  }
  constexpr int kTogether = std::min(8 / Vectors, kLanes);  // Rows of the head.
  const PqTable& table = *head.table;
  for (int first = 0; first < head.rows(); first += kLanes) {
    Floats sums[Vectors][kLanes];
#pragma GCC unroll 2
    for (int top = 0; top < kLanes; top += kTogether) {
#pragma GCC unroll 8
      for (int i = 0; i < Vectors * kTogether; ++i) sums[i % Vectors][top + i / Vectors] = splat(0);
      const uint32_t* words = head.word<kv::Pq>(first + top, 0);
      for (int pair = 0; pair < pairs; pair += kv::Pq::kWordPairs, words += kPanelRows) {
        prefetch(words, head.ahead, 1);
#pragma GCC unroll 32
        for (int i = 0; i < kv::Pq::kWordPairs * kTogether; ++i) {
          // Loads limit one vector, so it takes a word at a time. Two lack the registers for that.
          const int byte = Vectors == 1 ? i % 4 : i / kTogether;
          const int row = Vectors == 1 ? i / 4 : i % kTogether;
          const Floats centroid = table.splat_centroid(
              Vectors == 1 ? words[row] >> 8 * byte
                           : reinterpret_cast<const uint8_t*>(words + row)[byte]);
#pragma GCC unroll 2
          for (int vector = 0; vector < Vectors; ++vector) {
            Floats& sum = sums[vector][top + row];
            sum = hn::MulAdd(centroid, x[pair + byte][vector], sum);
          }
        }
      }
    }
#pragma GCC unroll 2
    for (int vector = 0; vector < Vectors; ++vector) {
      add_pair_sums(sums[vector], product.from(vector * kPairRows, 0), first);
    }
  }
}

HWY_INLINE void add_levels(kv::Pq /*code*/, const CodedHead& head, Product product) {
  for (; product.count > kPairRows; product = product.from(2 * kPairRows, 0)) {
    add_centroids<2>(head, product);
  }
  if (product.count > 0) add_centroids<1>(head, product);
}

#endif

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
