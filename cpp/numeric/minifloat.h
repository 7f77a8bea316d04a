// Floats of any width: a sign, an exponent, a mantissa.
#pragma once

#include "numeric/rounding.h"

namespace fewbits::numeric::minifloat {

// Whether codes are the top bits of the lane's own encoding, as bfloat16's are of float32's.
template <class F>
FB_INLINE bool shares_exponents(const Codec& codec) {
  return codec.min_exponent == 1 - Lanes<F>::kBias;
}

// Onto the grid, with the top binade's step carried on past the largest value.
template <class F>
FB_INLINE F round(const Codec& codec, F x, F threshold) {
  using L = Lanes<F>;
  const F smallest_normal = power_of_two<F>(codec.min_exponent);
  const F power = bit_cast<F>(lesser(greater(bits_of(binade(x)), bits_of(smallest_normal)),
                                     bits_of(power_of_two<F>(codec.max_exponent))));
  const bool to_even = codec.rounding == Rounding::kNearestEven;
  const int spare_bits = L::kMantissa - codec.mantissa;
  if (to_even && codec.has_subnormals && codec.mantissa > 0 && spare_bits > 0 &&
      codec.max_exponent + spare_bits < L::kBias) {
    // Adding a number whose last place is the step makes the hardware do the rounding.
    const F lift = power_of_two<F>(spare_bits);
    const F sum = L::exact_multiply_add(power, lift, magnitude(x));
    return with_sign_of(L::exact_multiply_add(power, -lift, sum), x);
  }

  F half_steps_per_binade = power_of_two<F>(codec.mantissa - 1);
  if (!codec.has_subnormals) {
    half_steps_per_binade = magnitude(x) < smallest_normal ? splat<F>(0.5) : half_steps_per_binade;
  }
  const F steps = x * two_over(power) * half_steps_per_binade;
  F whole;
  if (to_even && codec.mantissa == 0) {
    const IntOf<F> binades_up = (bits_of(power) - bits_of(smallest_normal)) >> L::kMantissa;
    whole = round_to_even_exponent(steps, L::to_float((binades_up + (codec.has_zero ? 0 : 1)) & 1));
  } else {
    whole = round_steps(codec.rounding, steps, x, threshold);
  }
  return whole * (two_over(half_steps_per_binade) * splat<F>(0.25)) * power;
}

// `value` is finite and one of the format's.
template <class F>
FB_INLINE IntOf<F> code_of(const Codec& codec, F value) {
  using L = Lanes<F>;
  const int spare_bits = L::kMantissa - codec.mantissa;
  const F size = magnitude(value), smallest_normal = power_of_two<F>(codec.min_exponent);
  IntOf<F> code;
  if (shares_exponents<F>(codec)) {
    code = bits_of(size) >> spare_bits;
  } else {
    // Doubling the normal numbers makes room for the subnormal ones in the binade below them.
    const F lifted = codec.has_zero ? size + L::at_least(size, smallest_normal) : size;
    code = (bits_of(lifted) - bits_of(smallest_normal)) >> spare_bits;
  }
  if (!codec.is_signed) return code;
  const IntOf<F> sign = bits_of(value) >> (8 * sizeof(ScalarOf<F>) - 1);
  return code | (sign & (splat_int<F>(1) << (codec.bits - 1)));
}

template <class F>
FB_INLINE F value_of(const Codec& codec, IntOf<F> code) {
  using L = Lanes<F>;
  const int spare_bits = L::kMantissa - codec.mantissa;
  const int32_t all_ones = static_cast<int32_t>((1ll << (codec.bits - codec.is_signed)) - 1);
  const IntOf<F> size_code = code & all_ones;
  const F smallest_normal = power_of_two<F>(codec.min_exponent);
  F size = bit_cast<F>(size_code << spare_bits);
  if (!shares_exponents<F>(codec)) {
    size = bit_cast<F>(bits_of(size) + bits_of(smallest_normal));
    if (codec.has_zero) size = L::at_most(size * splat<F>(0.5), size - smallest_normal);
  }
  if (!codec.has_subnormals) size = size < smallest_normal ? splat<F>(0) : size;
  if (codec.infinity_code != kNoCode) {
    size = size_code >= codec.infinity_code ? infinity<F>() : size;
    size = size_code > codec.infinity_code ? not_a_number<F>() : size;
  } else if (codec.nan_code == all_ones) {
    size = size_code == all_ones ? not_a_number<F>() : size;
  } else if (codec.nan_code != kNoCode) {
    size = code == codec.nan_code ? not_a_number<F>() : size;
  }
  if (!codec.is_signed) return size;
  return with_sign_of(size, bit_cast<F>(code << (8 * sizeof(ScalarOf<F>) - codec.bits)));
}

}  // namespace fewbits::numeric::minifloat
