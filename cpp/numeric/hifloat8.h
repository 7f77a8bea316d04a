// HiFloat8 is a float whose mantissa narrows as its exponent e moves away from zero.
//
//   code            |e|       mantissa
//   s 0001 mmm      0         3 bits        n is 1 for a negative exponent, and the bits marked e
//   s 001 n mmm     1         3             follow the unstored leading 1 of |e|
//   s 01 ne mmm     2, 3      3
//   s 10 nee mm     4 to 7    2
//   s 11 neee m     8 to 15   1
//   s 0000 mmm      the power of two 2^(mmm - 23), or zero
#pragma once

#include "numeric/rounding.h"

namespace fewbits::numeric::hifloat8 {

inline constexpr int kMinExponent = -22, kMinNormalExponent = -15, kMaxExponent = 15;

// A step is 1/8 of its binade up to |e| = 3, and that share doubles each time |e| does.
template <class F>
FB_INLINE F step_share(F power) {
  using L = Lanes<F>;
  const F anchor = power_of_two<F>(L::kMantissa - 4);
  const F sixteenths = bit_cast<F>(bits_of(anchor) + (bits_of(power) >> L::kMantissa)) -
                       (anchor + splat<F>(L::kBias / 16.0));
  return binade(L::at_least(magnitude(sixteenths), splat<F>(0.125)));
}

// The codec must be bounded, and must round outward.
template <class F, class Threshold>
FB_INLINE F round_common(const Codec& codec, F x, Threshold threshold) {
  const F size = Lanes<F>::at_most(magnitude(x), splat<F>(clamped_size(codec)));
  const F power = binade(Lanes<F>::at_least(size, power_of_two<F>(kMinExponent)));
  const F rounded = round_outward(codec.rounding, size, power * step_share(power), threshold);
  return with_sign_of(limit_size(codec, rounded), x) + splat<F>(0);
}

// Rounds to the grid, which continues past the largest value with the top binade's step.
template <class F, class Threshold>
FB_INLINE F round(const Codec& codec, F x, Threshold threshold) {
  using L = Lanes<F>;
  const F power = clamp(binade(x), power_of_two<F>(kMinExponent), power_of_two<F>(kMaxExponent));
  const F fraction = step_share(power), step = power * fraction;
  const F steps = x * bit_cast<F>(2 * bits_of(splat<F>(1)) - bits_of(step));
  if (!reads_parity(codec.rounding)) {
    return round_steps(codec.rounding, steps, x, threshold) * step;
  }
  const F odd_exponent = L::to_float(((bits_of(power) >> L::kMantissa) - L::kBias) & 1);
  const F lower_is_even = fraction == splat<F>(1) ? odd_exponent : splat<F>(0);
  return round_by_parity(codec.rounding, steps, x, lower_is_even) * step;
}

// `value` must be one of the format's finite values.
template <class F>
FB_INLINE IntOf<F> code_of(const Codec&, F value) {
  using L = Lanes<F>;
  using Int = IntOf<F>;
  const Int bits = bits_of(magnitude(value));
  const Int exponent = (bits >> L::kMantissa) - L::kBias;
  const Int mantissa = (bits >> (L::kMantissa - 3)) & 7;
  const Int negative = exponent < 0 ? splat_int<F>(-1) : splat_int<F>(0);
  const Int distance = (exponent ^ negative) - negative;
  Int code = 0x08 + (distance << 3) + (negative & 0x08) + mantissa;
  code = distance >= 2 ? 0x10 + (distance << 3) + (negative & 0x10) + mantissa : code;
  code = distance >= 4 ? 0x30 + (distance << 2) + (negative & 0x10) + (mantissa >> 1) : code;
  code = distance >= 8 ? 0x50 + (distance << 1) + (negative & 0x10) + (mantissa >> 2) : code;
  code = exponent < kMinNormalExponent ? greater(exponent + 23, splat_int<F>(0)) : code;
  return value < splat<F>(0) ? code | 0x80 : code;
}

template <class F>
FB_INLINE F value_of(const Codec& codec, IntOf<F> code) {
  using L = Lanes<F>;
  using Int = IntOf<F>;
  const Int body = code & 0x7f;
  // This holds |e| and three bits of mantissa as one number.
  Int fields = body >= 0x10 ? 0x08 + (body & 0x07) : body & 0x07;
  fields = body >= 0x20 ? 0x10 + (body & 0x0f) : fields;
  fields = body >= 0x40 ? 0x20 + ((body & 0x0f) << 1) : fields;
  fields = body >= 0x60 ? 0x40 + ((body & 0x0f) << 2) : fields;
  const Int negative = body >= 0x20 ? body & 0x10 : body & 0x08;
  fields = negative != 0 ? (fields & 7) - (fields & ~7) : fields;
  fields = body < 0x08 ? (body - 23) * 8 : fields;
  F size = bit_cast<F>((fields + 8 * L::kBias) << (L::kMantissa - 3));
  size = body == 0 ? splat<F>(0) : size;
  size = body == codec.infinity_code ? infinity<F>() : size;
  return code == codec.nan_code ? not_a_number<F>() : code >= 0x80 ? -size : size;
}

}  // namespace fewbits::numeric::hifloat8
