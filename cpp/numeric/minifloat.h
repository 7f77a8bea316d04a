// This is the codec of floats of any width, which have a sign, an exponent and a mantissa.
#pragma once

#include "numeric/rounding.h"

namespace fewbits::numeric::minifloat {

// Returns whether codes are the top bits of the lane's own encoding, as bfloat16's are of
// float32's.
template <class F>
FB_INLINE bool shares_exponents(const Codec& codec) {
  return codec.min_exponent == 1 - Lanes<F>::kBias;
}

// Adding a number whose last place is the grid's step makes the hardware round to nearest even.
template <class F>
FB_INLINE bool rounds_by_adding(const Codec& codec) {
  const int spare_bits = Lanes<F>::kMantissa - codec.mantissa;
  return codec.rounding == Rounding::kNearestEven && codec.has_subnormals && codec.mantissa > 0 &&
         spare_bits > 0 && codec.max_exponent + spare_bits < Lanes<F>::kBias;
}

template <class F>
FB_INLINE F round_by_adding(const Codec& codec, F size, F power) {
  const F lift = power_of_two<F>(Lanes<F>::kMantissa - codec.mantissa);
  return Lanes<F>::exact_multiply_add(power, -lift,
                                      Lanes<F>::exact_multiply_add(power, lift, size));
}

FB_INLINE bool is_like_ieee(const Codec& codec) {
  return codec.kind == Kind::kMinifloat && codec.has_negative_zero && codec.has_subnormals;
}

// The commonest formats take half the instructions: a magnitude is clamped before it is rounded.
FB_INLINE bool has_common_grid(const Codec& codec) {
  return is_like_ieee(codec) && codec.overflow != Overflow::kUnbounded && codec.mantissa > 0 &&
         codec.bits <= 16 && codec.min_exponent > -80 && codec.max_exponent < 80;
}

FB_INLINE bool is_common(const Codec& codec) {
  return has_common_grid(codec) && codec.overflow == Overflow::kSaturate;
}

template <class F>
FB_INLINE F power_below(const Codec& codec, F size) {
  return bit_cast<F>(greater(bits_of(binade(size)), bits_of(power_of_two<F>(codec.min_exponent))));
}

// Returns the largest magnitude that does not overflow when it is rounded to nearest even.
template <class Real>
FB_INLINE Real last_in_range(const Codec& codec) {
  const Real highest = static_cast<Real>(codec.highest),
             power = power_of_two<Real>(codec.max_exponent);
  const Real tie = highest + power * power_of_two<Real>(-codec.mantissa - 1);
  return bit_cast<Real>(bits_of(tie) - (round_by_adding(codec, tie, power) > highest));
}

template <class F, class Threshold>
FB_INLINE F round_common(const Codec& codec, F x, Threshold threshold) {
  if (codec.overflow != Overflow::kSaturate && codec.rounding == Rounding::kNearestEven) {
    // What is too large is replaced, so it needs no clamp.
    const F size = magnitude(x), rounded = round_by_adding(codec, size, power_below(codec, size));
    const auto overflows = size > splat<F>(last_in_range<ScalarOf<F>>(codec));
    return with_sign_of(overflows ? special_size<F>(codec) : rounded, x);
  }
  const F size = Lanes<F>::at_most(magnitude(x), splat<F>(clamped_size(codec)));
  const F power = power_below(codec, size), step = power * power_of_two<F>(-codec.mantissa);
  const F rounded = rounds_outward(codec.rounding)
                        ? round_outward(codec.rounding, size, step, threshold)
                        : round_by_adding(codec, size, power);
  return with_sign_of(limit_size(codec, rounded), x);
}

// Encodes a magnitude, rounding to nearest even. The code's sign bit, and all above it, may hold
// anything.
template <class F>
FB_INLINE IntOf<F> encode_common_size(const Codec& codec, F size) {
  using L = Lanes<F>;
  const int spare_bits = L::kMantissa - codec.mantissa;
  size = L::at_most(size, splat<F>(codec.highest));
  const F power = power_below(codec, size);
  // The sum's low bits count steps. They start from what cancels the lowest binade's exponent
  // field.
  const int32_t all_ones = (1 << (codec.bits - 1)) - 1;
  const int32_t start = (-(codec.min_exponent + L::kBias) * (1 << codec.mantissa)) & all_ones;
  const F lift = bit_cast<F>(bits_of(power_of_two<F>(spare_bits)) + start);
  return bits_of(L::exact_multiply_add(power, lift, size)) + (bits_of(power) >> spare_bits);
}

template <class F>
FB_INLINE IntOf<F> encode_common(const Codec& codec, F x) {
  using L = Lanes<F>;
  const IntOf<F> code = encode_common_size(codec, magnitude(x));
  const IntOf<F> sign = L::shift_in_zeros(bits_of(x), 8 * sizeof(ScalarOf<F>) - codec.bits);
  return L::blend_bits(code, sign, (1 << (codec.bits - 1)) - 1);
}

// Rounds to the grid, which continues past the largest value with the top binade's step.
template <class F, class Threshold>
FB_INLINE F round(const Codec& codec, F x, Threshold threshold) {
  using L = Lanes<F>;
  const F smallest_normal = power_of_two<F>(codec.min_exponent);
  const F power = bit_cast<F>(
      lesser(bits_of(power_below(codec, x)), bits_of(power_of_two<F>(codec.max_exponent))));
  if (rounds_by_adding<F>(codec))
    return with_sign_of(round_by_adding(codec, magnitude(x), power), x);

  F half_steps_per_binade = power_of_two<F>(codec.mantissa - 1);
  if (!codec.has_subnormals) {
    half_steps_per_binade = magnitude(x) < smallest_normal ? splat<F>(0.5) : half_steps_per_binade;
  }
  const F steps = x * two_over(power) * half_steps_per_binade;
  F whole;
  if (reads_parity(codec.rounding) && codec.mantissa == 0) {
    const IntOf<F> binades_up = (bits_of(power) - bits_of(smallest_normal)) >> L::kMantissa;
    const F lower_is_even = L::to_float((binades_up + (codec.has_zero ? 0 : 1)) & 1);
    whole = round_by_parity(codec.rounding, steps, x, lower_is_even);
  } else {
    whole = round_steps(codec.rounding, steps, x, threshold);
  }
  return whole * (two_over(half_steps_per_binade) * splat<F>(0.25)) * power;
}

// `value` must be one of the format's finite values.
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
  }
  // This is the code of -0, which is NaN in a format that has only one zero.
  if (codec.is_signed && !codec.has_negative_zero) {
    size = code == codec.nan_code ? not_a_number<F>() : size;
  }
  if (!codec.is_signed) return size;
  return with_sign_of(size, bit_cast<F>(code << (8 * sizeof(ScalarOf<F>) - codec.bits)));
}

}  // namespace fewbits::numeric::minifloat
