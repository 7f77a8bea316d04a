// These activations work on any lane type. In float32 they use only + - * /, so every back end
// gives the same bits, within a few units in the last place of the true value. NaN stays NaN.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm {

template <class F, class... Rest>
FB_INLINE F polynomial(F x, double constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return numeric::splat<F>(constant);
  } else {
    return polynomial(x, rest...) * x + numeric::splat<F>(constant);
  }
}

template <class F>
inline constexpr bool kIsDouble = sizeof(numeric::ScalarOf<F>) == sizeof(double);

#ifdef __CUDACC_RTC__
#define FB_LIBM(name) ::name
#else
#define FB_LIBM(name) __builtin_##name
#endif

// Returns x / y, for y from 1 to 2^60 and an x that is 0 or at least 2^-100 unless y is 1. The
// GPU's own division takes these same steps, but behind a branch for the other cases.
template <class F>
FB_INLINE F tame_quotient(F x, F y) {
#ifdef __CUDACC_RTC__
  if constexpr (!kIsDouble<F>) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(y));
    reciprocal = fma(reciprocal, fma(-y, reciprocal, 1.0f), reciprocal);
    const float quotient = x * reciprocal;
    return fma(fma(-y, quotient, x), reciprocal, quotient);
  }
#endif
  return x / y;
}

// Returns e^x for x <= 0. In float32, results under the smallest normal number are 0.
template <class F>
FB_INLINE F decay(F x) {
  using namespace numeric;
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(exp)(x);
  } else {
    const F anchor = integer::anchor<F>();
    const F anchored = x * splat<F>(1.4426950408889634) + anchor;
    const F twos = anchored - anchor;
    // ln 2 is split in two parts, and the first is so short that its product is exact.
    const F rest = (x - twos * splat<F>(0.693359375)) + twos * splat<F>(2.1219444005469058e-4);
    const F series = polynomial(rest, 1, 1, 1 / 2., 1 / 6., 1 / 24., 1 / 120., 1 / 720., 1 / 5040.);
    const F power = bit_cast<F>(((bits_of(anchored) + Lanes<F>::kBias) & 0xff) << 23);
    return x < splat<F>(-87) ? splat<F>(0) : series * power;
  }
}

template <class F>
FB_INLINE F sigmoid(F x) {
  const F one = numeric::splat<F>(1), small = decay(-numeric::magnitude(x));
  return tame_quotient(x < numeric::splat<F>(0) ? small : one, one + small);
}

template <class F>
FB_INLINE F hyperbolic_tangent(F x) {
  using namespace numeric;
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(tanh)(x);
  } else {
    const F one = splat<F>(1), small = decay(magnitude(x) * splat<F>(-2));
    const F near_zero = x * polynomial(x * x, 1, -1 / 3., 2 / 15., -17 / 315., 62 / 2835.);
    return magnitude(x) < splat<F>(0.25) ? near_zero
                                         : with_sign_of(tame_quotient(one - small, one + small), x);
  }
}

// Returns the cumulative distribution function of the standard normal distribution.
template <class F>
FB_INLINE F normal_share(F x) {
  using namespace numeric;
  const F half = splat<F>(0.5), one = splat<F>(1);
  if constexpr (kIsDouble<F>) {
    return half * FB_LIBM(erfc)(x * -0.7071067811865476);
  } else {
    // This is the Chebyshev fit of erfc in Numerical Recipes, whose relative error is 1.2e-7.
    const F size = Lanes<F>::at_most(magnitude(x), splat<F>(64));
    const F t = tame_quotient(one, one + size * splat<F>(0.3535533905932738));
    const F fit = polynomial(t, -1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806,
                             0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277);
    const F tail = half * t * decay(fit - half * x * x);
    return x < splat<F>(0) ? tail : one - tail;
  }
}

#undef FB_LIBM

template <class F>
FB_INLINE F activate(Activation activation, F x) {
  using namespace numeric;
  switch (activation) {
    case Activation::kRelu:
      return Lanes<F>::at_least(x, splat<F>(0));
    case Activation::kRelu6:
      return clamp(x, splat<F>(0), splat<F>(6));
    case Activation::kGelu:
      return x * normal_share(x);
    case Activation::kGeluTanh:
      return x * sigmoid(x * polynomial(x * x, 1.5957691216057308, 0.07135481627260025));
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kSigmoid:
      return sigmoid(x);
    case Activation::kTanh:
      return hyperbolic_tangent(x);
    default:
      return x;
  }
}

}  // namespace fewbits::gemm
