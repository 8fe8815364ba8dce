// The matricised tensor times Khatri-Rao product, in F64.
#pragma once

#include "device/kernel.h"
#include "kernels/sparse/pattern.h"

namespace tare::csr {

constexpr int kMostModes = 5;
/// Factors' rows are padded with zeros to whole cache lines.
constexpr int kFactorLine = 8;

/// A tensor as one mode sees it. A fibre is entries that differ only in the last of the other
/// modes, the leaf. Their sum meets the other factors only once.
struct Fibres {
  Pattern a;  ///< Has only pieces and cut rows. Its entries are the fibres.
  int others = 2;
  const int32_t* starts = nullptr;  ///< Of each fibre's entries, or null if each has one.
  /// The coordinates [fibres, others - 1], and the leaves [entries]. They take 16 bits if all fit.
  const void* uppers = nullptr;
  const void* leaves = nullptr;
  bool is_narrow = false;

  [[nodiscard]] TARE_HOST_DEVICE int start(int fibre) const {
    return starts != nullptr ? starts[fibre] : fibre;
  }
  [[nodiscard]] TARE_HOST_DEVICE int64_t upper(int fibre, int level) const {
    return at(uppers, int64_t{fibre} * (others - 1) + level);
  }
  [[nodiscard]] TARE_HOST_DEVICE int64_t leaf(int entry) const { return at(leaves, entry); }

 private:
  [[nodiscard]] TARE_HOST_DEVICE int at(const void* all, int64_t index) const {
    return is_narrow ? static_cast<const uint16_t*>(all)[index]
                     : static_cast<const int32_t*>(all)[index];
  }
};

/// Cut rows are left in `partial`, for MergeSums.
struct MttkrpCall {
  Fibres x;
  Values values;
  const double* factors[kMostModes - 1] = {};  ///< Of the other modes, with the width of `out`.
  Rows out;
  Rows partial;
};

/// The value of a CP model at each entry. `own` is the factor of the tensor's own mode.
struct PredictCall {
  MttkrpCall others;
  const double* own;
  double* out;

  TARE_HOST_DEVICE void take(int row, int fibre) const {
    const Fibres& x = others.x;
    const int width = others.out.width;
    for (int entry = x.start(fibre); entry < x.start(fibre + 1); ++entry) {
      double sums[kFactorLine] = {};
      for (int first = 0; first < width; first += kFactorLine) {
        double terms[kFactorLine];
        const double* from = own + int64_t{row} * width + first;
        for (int i = 0; i < kFactorLine; ++i) terms[i] = from[i];
        for (int level = 0; level < x.others; ++level) {
          from = others.factors[level] +
                 (level + 1 < x.others ? x.upper(fibre, level) : x.leaf(entry)) * width + first;
          for (int i = 0; i < kFactorLine; ++i) terms[i] *= from[i];
        }
        for (int i = 0; i < kFactorLine; ++i) sums[i] += terms[i];
      }
      out[entry] =
          (sums[0] + sums[4]) + (sums[1] + sums[5]) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
    }
  }
};

}  // namespace tare::csr

namespace tare {

TARE_KERNEL(void, mttkrp, const csr::MttkrpCall& call);
TARE_KERNEL(void, predict_entries, const csr::PredictCall& call);

}  // namespace tare
