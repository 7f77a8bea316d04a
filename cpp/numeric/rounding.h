// The seven rounding modes, as one operation: a count of grid steps to a whole number.
#pragma once

#include "numeric/codec.h"
#include "numeric/lanes.h"

namespace fewbits::numeric {

// Stochastic rounding moves away from zero when the fraction is at least this: 1 - (r + 1/2) / 2^16
// for 16 random bits r. It is built in the mantissa of a number near 128, with no conversion.
template <class F>
FB_INLINE F stochastic_threshold(IntOf<F> random_bits) {
  const F anchor = power_of_two<F>(Lanes<F>::kMantissa - 16);
  return bit_cast<F>(bits_of(anchor) | (random_bits ^ 0xffff)) - (anchor - power_of_two<F>(-17));
}

// `steps` is x over the grid's step there. It may have underflowed to zero where x has not, so the
// directed modes look at x too. The sign of zero is kept.
template <class F>
FB_INLINE F round_steps(Rounding rounding, F steps, F x, F threshold) {
  if (rounding == Rounding::kNearestEven) return Lanes<F>::nearest_whole(steps);
  const F whole = Lanes<F>::truncate(steps);
  const F rest = steps - whole;
  const F away = whole + with_sign_of(splat<F>(1), steps);
  const F zero = splat<F>(0), half = splat<F>(0.5);
  switch (rounding) {
    case Rounding::kNearestAway:
      return magnitude(rest) >= half ? away : whole;
    case Rounding::kNearestUp:
      return ((rest >= half) | (rest < -half)) ? away : whole;
    case Rounding::kUp:
      return (x > zero) & ((rest != zero) | (whole == zero)) ? away : whole;
    case Rounding::kDown:
      return (x < zero) & ((rest != zero) | (whole == zero)) ? away : whole;
    case Rounding::kStochastic:
      return magnitude(rest) >= threshold ? away : whole;
    default:
      return whole;
  }
}

FB_INLINE bool rounds_outward(Rounding rounding) {
  return rounding == Rounding::kNearestAway || rounding == Rounding::kStochastic;
}

// A magnitude to a multiple of `step`, in those two modes. The step is a power of two from 2^-100
// to 2^100, and the result is exact below 2^23 steps.
template <class F>
FB_INLINE F round_outward(Rounding rounding, F size, F step, F threshold) {
  if (rounding == Rounding::kNearestAway) threshold = splat<F>(0.5);
#ifdef __CUDACC_RTC__
  // A GPU can chop in the same instruction that adds, which saves the comparison.
  if constexpr (sizeof(F) == 4) {
    const float nudged = __fmaf_rz(1 - threshold, step, size);
    return fmaf(step, -0x1p23f, __fmaf_rz(step, 0x1p23f, nudged));
  }
#endif
  const F steps = size * bit_cast<F>(2 * bits_of(splat<F>(1)) - bits_of(step));
  const F whole = Lanes<F>::truncate(steps);
  return (steps - whole >= threshold ? whole + splat<F>(1) : whole) * step;
}

// With no mantissa bits both neighbours of a tie are powers of two, and the even code has to be
// told from the exponent. `lower_is_even` is 1 where the binade's own code is even, else 0.
template <class F>
FB_INLINE F round_to_even_exponent(F steps, F lower_is_even) {
  const F size = Lanes<F>::nearest_whole(magnitude(steps) - lower_is_even) + lower_is_even;
  return with_sign_of(size, steps);
}

}  // namespace fewbits::numeric
