// Activation functions on vectors.
#if defined(TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#undef TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#else
#define TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include "core/simd-inl.h"
#include "kernels/rows/rows.h"

HWY_BEFORE_NAMESPACE();
namespace tare::HWY_NAMESPACE {

/// e^x, or zero where that would be a denormal, on which processors are slow. It keeps a NaN,
/// which Highway's would make zero.
HWY_INLINE Floats exponential(Floats x) {
  const auto vanishes = hn::Lt(x, splat(-80));
  const Floats power = hn::Exp(kFloats, hn::IfThenZeroElse(vanishes, x));
  return hn::IfThenElse(hn::IsNaN(x), x, hn::IfThenZeroElse(vanishes, power));
}

/// x * sigmoid(gate). A NaN in the gate stays one.
HWY_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  const Floats bounded = hn::IfThenElse(hn::Lt(gate, splat(-80)), splat(80), hn::Neg(gate));
  return hn::Div(x, hn::Add(splat(1), exponential(bounded)));
}

/// x times the normal distribution's mass below it, by formula 7.1.26 of Abramowitz and Stegun.
HWY_INLINE Floats gelu(Floats x) {
  const Floats t =
      hn::Div(splat(1), hn::MulAdd(hn::Abs(x), splat(0.3275911F * kHalfRoot), splat(1)));
  Floats series = splat(1.061405429F / 2);
  for (const float factor : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, splat(factor / 2));
  }
  const Floats tail =
      hn::Mul(hn::Mul(series, t), exponential(hn::Mul(hn::Mul(x, x), splat(-0.5F))));
  return hn::Mul(x, hn::IfThenElse(hn::Lt(x, splat(0)), tail, hn::Sub(splat(1), tail)));
}

HWY_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGeluTanh:
      return times_sigmoid(
          x, hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(kGeluCubic), splat(kGeluLinear))));
    case Activation::kTanh:
      // Highway's tanh clamps its argument, which would hide a NaN.
      return hn::IfThenElse(hn::IsNaN(x), x, hn::Tanh(kFloats, x));
    case Activation::kRelu:
      return hn::IfThenZeroElse(hn::Lt(x, splat(0)), x);
    case Activation::kSigmoid:
      return times_sigmoid(splat(1), x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kNone:
      break;
  }
  return x;
}

}  // namespace tare::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
