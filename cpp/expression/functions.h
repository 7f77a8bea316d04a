// These are the elementary functions of expressions, for any lane type. In float32 they use only
// operations that IEEE 754 defines exactly, so every back end gives the same bits, within a few
// units in the last place of the true value. NaN stays NaN. Doubles go to the C library.
//
// The polynomials that are not Taylor's are minimax fits, with a relative error under 2^-23.
#pragma once

#include "numeric/integer.h"

#ifdef __CUDACC__
#define FB_LIBM(name) ::name
#else
#define FB_LIBM(name) __builtin_##name
#endif

namespace fewbits::expression {

using numeric::bits_of, numeric::infinity, numeric::IntOf, numeric::Lanes, numeric::magnitude,
    numeric::not_a_number, numeric::splat, numeric::with_sign_of;

template <class F>
inline constexpr bool kIsDouble = sizeof(numeric::ScalarOf<F>) == sizeof(double);

inline constexpr double kLnTwo = 0.6931471805599453;

template <class F>
FB_INLINE F multiply_add(F a, F b, F c) {
  return Lanes<F>::fused_multiply_add(a, b, c);
}

template <class F, class... Rest>
FB_INLINE F polynomial(F x, double constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<F>(constant);
  } else {
    return multiply_add(polynomial(x, rest...), x, splat<F>(constant));
  }
}

// Returns x / y, for y from 1 to 2^60 and an x that is 0 or at least 2^-100 unless y is 1. The
// GPU's own division takes these same steps, but behind a branch for the other cases.
template <class F>
FB_INLINE F tame_quotient(F x, F y) {
#ifdef __CUDACC__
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

// Holds e^x or 2^x as 2^twos (1 + rest).
template <class F, bool kBaseIsTwo = false>
struct Exponential {
  IntOf<F> biased_twos;  // Its low 9 bits are those of twos + 127.
  F rest_over_x, x;      // These are of the reduced x, which is at most ln 2 / 2 in magnitude.

  FB_INLINE explicit Exponential(F given) {
    const F anchor = numeric::integer::anchor<F>() + splat<F>(Lanes<F>::kBias);
    const F anchored = multiply_add(given, splat<F>(kBaseIsTwo ? 1 : 1 / kLnTwo), anchor);
    const F twos = anchored - anchor;
    // ln 2 is split in two parts, and the first is so short that its product is exact.
    x = kBaseIsTwo ? (given - twos) * splat<F>(kLnTwo)
                   : multiply_add(twos, splat<F>(0.693359375 - kLnTwo),
                                  multiply_add(twos, splat<F>(-0.693359375), given));
    biased_twos = bits_of(anchored);
    rest_over_x =
        polynomial(x, 1, 0.499999934, 0.166665201, 0.0416683942, 0.00836878043, 0.00138144667);
  }

  FB_INLINE F mantissa() const { return multiply_add(rest_over_x, x, splat<F>(1)); }
  // It is 0 where twos is -127.
  FB_INLINE F power() const { return bit_cast<F>(biased_twos << 23); }
};

// Returns e^x for x <= 0. In float32, results under 2^-126.5 are 0.
template <class F>
FB_INLINE F decay(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(exp)(x);
  } else {
    const Exponential<F> parts(Lanes<F>::at_least(x, splat<F>(-88)));
    return parts.mantissa() * parts.power();
  }
}

template <bool kBaseIsTwo, class F>
FB_INLINE F exponential(F x) {
  if constexpr (kIsDouble<F>) {
    return kBaseIsTwo ? FB_LIBM(exp2)(x) : FB_LIBM(exp)(x);
  } else {
    constexpr double kUnit = kBaseIsTwo ? 1 : kLnTwo;
    const Exponential<F, kBaseIsTwo> parts(
        numeric::clamp(x, splat<F>(-152 * kUnit), splat<F>(130 * kUnit)));
    // The power is applied in two steps, so that each is a normal number.
    const auto is_negative = x < splat<F>(0);
    const IntOf<F> nearer_one = is_negative ? parts.biased_twos + 64 : parts.biased_twos - 64;
    return parts.mantissa() * bit_cast<F>(nearer_one << 23) *
           (is_negative ? splat<F>(0x1p-64) : splat<F>(0x1p64));
  }
}

template <class F>
FB_INLINE F exponential_minus_one(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(expm1)(x);
  } else {
    const Exponential<F> parts(numeric::clamp(x, splat<F>(-20), splat<F>(90)));
    const F half_power = bit_cast<F>((parts.biased_twos - 1) << 23);
    const F rest = parts.rest_over_x * parts.x;
    const F far = multiply_add(rest, half_power, half_power - splat<F>(0.5)) * splat<F>(2);
    return x > splat<F>(89) ? infinity<F>() : magnitude(x) < splat<F>(0x1p-25) ? x : far;
  }
}

template <bool kBaseIsTwo, class F>
FB_INLINE F logarithm(F x) {
  if constexpr (kIsDouble<F>) {
    return kBaseIsTwo ? FB_LIBM(log2)(x) : FB_LIBM(log)(x);
  } else {
    const auto is_subnormal = x < splat<F>(0x1p-126);
    const IntOf<F> bits = bits_of(is_subnormal ? x * splat<F>(0x1p24) : x);
    // The mantissa is taken from the root of a half to the root of 2.
    const IntOf<F> exponent = ((bits & Lanes<F>::kMagnitudeMask) - 0x3f3504f3) >> 23;
    const F f = bit_cast<F>((bits & Lanes<F>::kMagnitudeMask) - (exponent << 23)) - splat<F>(1);
    const F twos = Lanes<F>::to_float(exponent) - (is_subnormal ? splat<F>(24) : splat<F>(0));
    const F rest = polynomial(f, -0.499999892, 0.333333083, -0.25001522, 0.200030156, -0.166111503,
                              0.141634692, -0.132087955, 0.130048319, -0.0782337753);
    const F of_mantissa = multiply_add(rest * f, f, f);
    const F y = kBaseIsTwo ? multiply_add(of_mantissa, splat<F>(1 / kLnTwo), twos)
                           : multiply_add(twos, splat<F>(kLnTwo), of_mantissa);
    const F special = x == splat<F>(0) ? -infinity<F>() : x < splat<F>(0) ? not_a_number<F>() : x;
    return (x > splat<F>(0)) & (x < infinity<F>()) ? y : special;
  }
}

template <class F>
FB_INLINE F logarithm_of_one_plus(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(log1p)(x);
  } else {
    // The second term makes up for the rounding of the sum.
    const F one = splat<F>(1), sum = one + x, y = logarithm<false>(sum);
    return sum == one ? x : magnitude(y) < infinity<F>() ? y + (x - (sum - one)) / sum : y;
  }
}

// In float32 the error grows with the logarithm of the result, to 2^-17 at the ends of the range.
template <class F>
FB_INLINE F power(F x, F y) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(pow)(x, y);
  } else {
    const F one = splat<F>(1), half = y * splat<F>(0.5);
    const F size = magnitude(x) == one ? one : exponential<true>(y * logarithm<true>(magnitude(x)));
    const auto is_whole = Lanes<F>::truncate(y) == y;
    F result = is_whole & (Lanes<F>::truncate(half) != half) ? with_sign_of(size, x) : size;
    result =
        (x < splat<F>(0)) & (x > -infinity<F>()) ? (is_whole ? result : not_a_number<F>()) : result;
    return y == splat<F>(0) ? one : result;
  }
}

// Returns 1 / y for y of at least 1, or 0 where that is under 2^-126. The GPU's own reciprocal
// takes these same steps, but behind a branch.
template <class F>
FB_INLINE F flushed_reciprocal(F y) {
#ifdef __CUDACC__
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(y));
  // The minimum drops the NaN that an infinite y makes.
  return fma(estimate, fminf(fma(-y, estimate, 1.0f), 1.0f), estimate);
#else
  return y > splat<F>(0x1p126) ? splat<F>(0) : splat<F>(1) / y;
#endif
}

template <class F>
FB_INLINE F sigmoid(F x) {
  if constexpr (kIsDouble<F>) {
    return 1 / (1 + FB_LIBM(exp)(-x));
  } else {
    // The power is infinite at the upper limit.
    const Exponential<F> parts(numeric::clamp(-x, splat<F>(-20), splat<F>(89)));
    return flushed_reciprocal(multiply_add(parts.mantissa(), parts.power(), splat<F>(1)));
  }
}

template <class F>
FB_INLINE F hyperbolic_tangent(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(tanh)(x);
  } else {
    // With e = 2^twos (1 + rest), both 1 - e and 1 + e take one rounding.
    const Exponential<F> parts(Lanes<F>::at_least(magnitude(x) * splat<F>(-2), splat<F>(-20)));
    const F one = splat<F>(1), rest = parts.rest_over_x * parts.x, scale = parts.power();
    const F size = tame_quotient(multiply_add(-rest, scale, one - scale),
                                 multiply_add(rest, scale, one + scale));
    return magnitude(x) < splat<F>(0x1p-13) ? x : with_sign_of(size, x);
  }
}

// Returns the share of the standard normal distribution that lies above `size`, which is at least
// 0.
template <class F>
FB_INLINE F normal_tail(F size) {
  size = Lanes<F>::at_most(size, splat<F>(14));
  const F one = splat<F>(1), t = tame_quotient(one, multiply_add(size, splat<F>(0.3), one));
  const F fit = polynomial(t, 0.119625166, 0.120816884, 0.0995231192, 0.129843221, -0.0560954838,
                           0.208964126, -0.15871332, 0.036036227);
  return t * fit * decay(size * splat<F>(-0.5) * size);
}

template <class F>
FB_INLINE F normal_cdf(F x) {
  if constexpr (kIsDouble<F>) {
    return 0.5 * FB_LIBM(erfc)(x * -0.7071067811865476);
  } else {
    const F tail = normal_tail(magnitude(x));
    return x < splat<F>(0) ? tail : splat<F>(1) - tail;
  }
}

template <class F>
FB_INLINE F error_function(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(erf)(x);
  } else {
    constexpr double kSlope = 1.1283791670955126;
    const F near_zero = x * polynomial(x * x, kSlope, -kSlope / 3, kSlope / 10, -kSlope / 42,
                                       kSlope / 216, -kSlope / 1320, kSlope / 9360);
    const F tail = normal_tail(magnitude(x) * splat<F>(1.4142135623730951));
    const F far = with_sign_of(multiply_add(tail, splat<F>(-2), splat<F>(1)), x);
    return magnitude(x) < splat<F>(0.625) ? near_zero : far;
  }
}

// Returns sin(x + quarters pi / 2). In float32 the absolute error is under 2^-22 + 2^-43 |x|.
template <class F>
FB_INLINE F sine(F x, int quarters) {
  if constexpr (kIsDouble<F>) {
    return quarters ? FB_LIBM(cos)(x) : FB_LIBM(sin)(x);
  } else {
    const auto less_quarters = [](F angle, F count) FB_LAMBDA {
      angle = multiply_add(count, splat<F>(-0x1.921fb6p0), angle);
      angle = multiply_add(count, splat<F>(0x1.777a5cp-25), angle);
      return multiply_add(count, splat<F>(0x1.ee59dap-50), angle);
    };
    // A float cannot count the quarters of a large angle, so that first loses its whole turns.
    const F turns = Lanes<F>::nearest_whole(x * splat<F>(0.15915494309189535));
    F angle = magnitude(x) > splat<F>(0x1p20) ? less_quarters(x, turns * splat<F>(4)) : x;
    const F anchor = numeric::integer::anchor<F>(), nothing = x - x;
    angle = numeric::clamp(angle, splat<F>(-0x1p21), splat<F>(0x1p21));
    const F anchored = multiply_add(angle, splat<F>(0.6366197723675814), anchor);
    const F r = less_quarters(angle, anchored - anchor), square = r * r;
    const IntOf<F> quadrant = bits_of(anchored) + quarters;
    const F odd =
        r * polynomial(square, 1, -0.166666666, 0.00833332442, -0.000198379425, 2.70669436e-6);
    const F even = polynomial(square, 1, -0.499999992, 0.0416665689, -0.00138852365, 2.42630103e-5);
    const F y = (quadrant & 1) != 0 ? even : odd;
    return ((quadrant & 2) != 0 ? -y : y) - nothing;
  }
}

template <class F>
FB_INLINE F arctangent(F x) {
  if constexpr (kIsDouble<F>) {
    return FB_LIBM(atan)(x);
  } else {
    const F one = splat<F>(1), size = magnitude(x);
    const F t = size > one ? one / size : size;
    const F y = t * polynomial(t * t, 1, -0.33333167, 0.199941372, -0.142142089, 0.106789394,
                               -0.0758057611, 0.043553515, -0.0165811688, 0.00297458655);
    return with_sign_of(size > one ? splat<F>(1.5707963267948966) - y : y, x);
  }
}

}  // namespace fewbits::expression

#undef FB_LIBM
