// This is the codec of integers and fixed point. Signed codes are in two's complement.
#pragma once

#include "numeric/rounding.h"

namespace fewbits::numeric::integer {

// A whole number added to this lands in the low bits of its mantissa, in two's complement. A GPU
// adds eight times as fast as it converts.
template <class F>
FB_INLINE F anchor() {
  return power_of_two<F>(Lanes<F>::kMantissa) * splat<F>(1.5);
}

template <class F>
FB_INLINE bool fits_anchor(const Codec& codec) {
  return codec.bits < Lanes<F>::kMantissa - 1;
}

// Rounds to the grid, which continues past both ends of the format.
template <class F, class Threshold>
FB_INLINE F round(const Codec& codec, F x, Threshold threshold) {
  const F steps = x * power_of_two<F>(codec.fraction);
  const F step = power_of_two<F>(-codec.fraction);
  if (codec.overflow == Overflow::kUnbounded || codec.overflow == Overflow::kWrap) {
    const F value = round_steps(codec.rounding, steps, x, threshold) * step + splat<F>(0);
    return magnitude(steps) == infinity<F>() ? x : value;
  }
  if (codec.rounding == Rounding::kNearestEven && fits_anchor<F>(codec)) {
    return ((steps + anchor<F>()) - anchor<F>()) * step;
  }
  // Below, adding zero turns -0 into +0.
  if (rounds_outward(codec.rounding) && fits_anchor<F>(codec) && codec.fraction >= -100 &&
      codec.fraction <= 100) {
    return with_sign_of(round_outward(codec.rounding, magnitude(x), step, threshold), x) +
           splat<F>(0);
  }
  return Lanes<F>::exact_multiply_add(round_steps(codec.rounding, steps, x, threshold), step,
                                      splat<F>(0));
}

// Returns the value whose code is the low bits of `rounded`. Every step here is exact.
template <class F>
FB_INLINE F wrap(const Codec& codec, F rounded) {
  const F steps = rounded * power_of_two<F>(codec.fraction), codes = power_of_two<F>(codec.bits);
  const F turns = Lanes<F>::truncate(steps * power_of_two<F>(-codec.bits));
  // A count that overflowed is a multiple of any power of two that fits.
  F rest = magnitude(steps) == infinity<F>() ? splat<F>(0) : steps - turns * codes;
  const F least = codes * splat<F>(codec.is_signed ? -0.5 : 0);
  rest = rest < least ? rest + codes : rest;
  rest = rest >= least + codes ? rest - codes : rest;
  return rest * power_of_two<F>(-codec.fraction) + splat<F>(0);
}

template <class F>
FB_INLINE IntOf<F> code_of(const Codec& codec, F value) {
  const F steps = value * power_of_two<F>(codec.fraction);
  const IntOf<F> code =
      fits_anchor<F>(codec) ? bits_of(steps + anchor<F>()) : Lanes<F>::to_int(steps);
  return code & ((splat_int<F>(1) << codec.bits) - 1);
}

template <class F>
FB_INLINE F value_of(const Codec& codec, IntOf<F> code) {
  const IntOf<F> sign_bit = splat_int<F>(codec.is_signed) << (codec.bits - 1);
  const F step = power_of_two<F>(-codec.fraction);
  if (!fits_anchor<F>(codec)) return Lanes<F>::to_float((code ^ sign_bit) - sign_bit) * step;
  const IntOf<F> zero = bits_of(anchor<F>()) | sign_bit;
  return (bit_cast<F>(code ^ zero) - bit_cast<F>(zero)) * step;
}

}  // namespace fewbits::numeric::integer
