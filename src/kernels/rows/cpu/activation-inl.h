// Activation functions on vectors.
#if defined(TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#undef TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#else
#define TARE_KERNELS_ROWS_CPU_ACTIVATION_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>

#include <array>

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

/// The coefficients begin with that of the highest power.
HWY_INLINE Floats polynomial(Floats x, const std::array<float, 6>& coefficients) {
  Floats sum = splat(coefficients[0]);
#pragma GCC unroll 5
  for (size_t i = 1; i < coefficients.size(); ++i) sum = hn::MulAdd(sum, x, splat(coefficients[i]));
  return sum;
}

/// x times the normal distribution's mass below it. Up to 5.5, that mass is within 2e-7 of
/// 1/2 + x P(x^2) / Q(x^2), which is a minimax fit, and beyond it is 0 or 1.
HWY_INLINE Floats gelu(Floats x) {
  const Floats squares = hn::Mul(x, x);
  const Floats p = polynomial(squares, {2.27493171e-08F, 6.35213155e-06F, 0.000168827173F,
                                        0.00467726961F, 0.0338527896F, 0.398942232F});
  const Floats q = polynomial(
      squares, {1.19750359e-06F, 7.36479997e-05F, 0.00188445323F, 0.028645955F, 0.251522273F, 1});
  const Floats near = hn::Mul(x, hn::MulAdd(x, hn::Div(p, q), splat(0.5F)));
  return hn::IfThenElse(hn::Gt(squares, splat(5.5F * 5.5F)), hn::ZeroIfNegative(x), near);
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
