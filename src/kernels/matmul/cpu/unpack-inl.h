// Gives a panel back as rows.
#if defined(TARE_KERNELS_MATMUL_CPU_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_MATMUL_CPU_UNPACK_INL_H
#undef TARE_KERNELS_MATMUL_CPU_UNPACK_INL_H
#else
#define TARE_KERNELS_MATMUL_CPU_UNPACK_INL_H
#endif

#include <array>
#include <cstring>

#include "kernels/matmul/cpu/product-inl.h"
#include "layouts/lossless/cpu-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// The formats of another framework's weights. Their readers keep every bit, and can skip columns.
template <class Format>
constexpr bool kKeepsBf16 =
    std::is_same_v<Format, LosslessPanels> || std::is_same_v<Format, DensePanels<BFloat16>>;

/// Writes eight columns of a part, given as floats that BF16 holds, into the part's rows.
HWY_INLINE void transpose_part(const float (*columns)[kPanelRows], int first_row,
                               BFloat16 (*rows)[kBlockColumns], int first_column) {
  const auto pair = [&](int column) TARE_SIMD_LAMBDA {
    return hn::Or(hn::ShiftRight<16>(hn::BitCast(kWords, load(&columns[column][first_row]))),
                  hn::BitCast(kWords, load(&columns[column + 1][first_row])));
  };
  // Two rounds of interleaving leave a row in each 128 bits.
  std::array words = {pair(0), pair(2), pair(4), pair(6)};
#pragma GCC unroll 2
  for (int round = 0; round < 2; ++round) {
    words = {hn::InterleaveLower(kWords, words[0], words[2]),
             hn::InterleaveUpper(kWords, words[0], words[2]),
             hn::InterleaveLower(kWords, words[1], words[3]),
             hn::InterleaveUpper(kWords, words[1], words[3])};
  }
  HWY_ALIGN uint32_t lanes[4][kLanes];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) hn::Store(words[i], kWords, lanes[i]);
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    std::memcpy(&rows[first_row + row][first_column], &lanes[row % 4][row - row % 4], 16);
  }
}

/// `out` has the panel's own rows, in BF16.
template <class Reader>
void unpack_panel(Reader reader, const Rows& out) {
  static_assert(kColumnMultiple == 8);
  for (int left = 0; left < out.width; left += kBlockColumns) {
    const int width = std::min(kBlockColumns, out.width - left);
    HWY_ALIGN float columns[kBlockColumns][kPanelRows];
    reader.read(round_up(width, kColumnMultiple),
                [&](int column, int part, Floats weights)
                    TARE_SIMD_LAMBDA { store(weights, &columns[column][int64_t{part} * kLanes]); });
    HWY_ALIGN BFloat16 rows[kPanelRows][kBlockColumns];
    for (int column = 0; column < width; column += kColumnMultiple) {
      for (int row = 0; row < kPanelRows; row += kLanes) {
        transpose_part(columns + column, row, rows, column);
      }
    }
    for (int row = 0; row < out.count; ++row) {
      std::copy_n(rows[row], width, out.row<BFloat16>(row) + left);
    }
  }
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
