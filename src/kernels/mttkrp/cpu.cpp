// A thread takes pieces through a few cache lines of the factors' columns, with sums in registers.
#include "device/dispatch.h"
#include "kernels/mttkrp/mttkrp.h"
#include "kernels/sparse/cpu/tasks.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/mttkrp/cpu.cpp"
#include <hwy/foreach_target.h>

#include "core/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {
namespace {

constexpr hn::ScalableTag<double> kDoubles;
constexpr int kDoubleLanes = hn::MaxLanes(kDoubles);
using Doubles = hn::Vec<hn::ScalableTag<double>>;
using Pieces = std::span<const csr::Piece>;

template <class Index, bool HasStarts, int Lines>
HWY_NOINLINE void take_fibres(const csr::MttkrpCall& call, Pieces pieces, int first) {
  constexpr int kVectors = Lines * csr::kFactorLine / kDoubleLanes;
  const csr::Values values = call.values;
  const int levels = call.x.others - 1;
  const int64_t width = call.out.width;
  const int32_t* starts = call.x.starts;
  const auto* leaves = static_cast<const Index*>(call.x.leaves);
  const double* of_leaves = call.factors[levels] + first;
  const double* of_uppers = call.factors[0] + first;
  const auto each = [](const auto& work) TARE_SIMD_LAMBDA {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) work(v, v * kDoubleLanes);
  };
  for (const csr::Piece piece : pieces) {
    Doubles sums[kVectors];
    each([&](int v, int) TARE_SIMD_LAMBDA { sums[v] = hn::Zero(kDoubles); });
    const Index* upper = static_cast<const Index*>(call.x.uppers) + int64_t{piece.begin} * levels;
    for (int fibre = piece.begin, entry = HasStarts ? starts[fibre] : fibre; fibre < piece.end;
         ++fibre, upper += levels) {
      Doubles terms[kVectors];
      const double* row = of_leaves + leaves[entry] * width;
      Doubles value = hn::Set(kDoubles, values.at<double>(entry++));
      each([&](int v, int at)
               TARE_SIMD_LAMBDA { terms[v] = hn::Mul(value, hn::Load(kDoubles, row + at)); });
      for (; HasStarts && entry < starts[fibre + 1]; ++entry) {
        row = of_leaves + leaves[entry] * width;
        value = hn::Set(kDoubles, values.at<double>(entry));
        each([&](int v, int at) TARE_SIMD_LAMBDA {
          terms[v] = hn::MulAdd(value, hn::Load(kDoubles, row + at), terms[v]);
        });
      }
      for (int level = 1; level < levels; ++level) {
        row = call.factors[level] + first + upper[level] * width;
        each([&](int v, int at)
                 TARE_SIMD_LAMBDA { terms[v] = hn::Mul(terms[v], hn::Load(kDoubles, row + at)); });
      }
      row = of_uppers + upper[0] * width;
      each([&](int v, int at) TARE_SIMD_LAMBDA {
        sums[v] = hn::MulAdd(terms[v], hn::Load(kDoubles, row + at), sums[v]);
      });
    }
    double* to =
        piece.is_whole() ? call.out.row<double>(piece.row) : call.partial.row<double>(piece.slot);
    each([&](int v, int at) TARE_SIMD_LAMBDA { hn::StoreU(sums[v], kDoubles, to + first + at); });
  }
}

template <class Index, bool HasStarts>
void take_columns(const csr::MttkrpCall& call, Pieces pieces, int /*worker*/) {
  int first = 0;
  for (; first + 2 * csr::kFactorLine <= call.out.width; first += 2 * csr::kFactorLine) {
    take_fibres<Index, HasStarts, 2>(call, pieces, first);
  }
  if (first < call.out.width) take_fibres<Index, HasStarts, 1>(call, pieces, first);
}

HWY_FLATTEN void predict_pieces(const csr::PredictCall& call, Pieces pieces, int /*worker*/) {
  for (const csr::Piece piece : pieces) {
    for (int fibre = piece.begin; fibre < piece.end; ++fibre) call.take(piece.row, fibre);
  }
}

}  // namespace

void mttkrp(dev::Cpu& cpu, const csr::MttkrpCall& call) {
  const bool has_starts = call.x.starts != nullptr;
  const auto take =
      call.x.is_narrow ? (has_starts ? take_columns<uint16_t, true> : take_columns<uint16_t, false>)
                       : (has_starts ? take_columns<int32_t, true> : take_columns<int32_t, false>);
  csr::run_balanced(cpu, call.x.a, call.x.others * call.out.width,
                    std::bind_front(take, std::cref(call)));
}

void predict_entries(dev::Cpu& cpu, const csr::PredictCall& call) {
  const csr::Fibres& x = call.others.x;
  csr::run_balanced(cpu, x.a, 2 * x.others * call.others.out.width,
                    std::bind_front(predict_pieces, std::cref(call)));
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE

namespace tare {

HWY_EXPORT(mttkrp);
HWY_EXPORT(predict_entries);

void cpu::mttkrp(dev::Cpu& device, const csr::MttkrpCall& call) {
  TARE_DISPATCH(mttkrp)(device, call);
}

void cpu::predict_entries(dev::Cpu& device, const csr::PredictCall& call) {
  TARE_DISPATCH(predict_entries)(device, call);
}

}  // namespace tare
#endif
