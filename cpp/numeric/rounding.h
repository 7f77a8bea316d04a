// All the rounding modes are one operation, which rounds a count of grid steps to a whole number.
#pragma once

#include "numeric/codec.h"
#include "numeric/stochastic.h"

namespace fewbits::numeric {

// Moves an inexact count of steps to its neighbour with the odd code. `flip` is 1 where an odd
// count has an even code, and otherwise 0.
template <class F>
FB_INLINE F round_steps_to_odd(F steps, F x, F flip) {
  const F whole = Lanes<F>::truncate(steps), zero = splat<F>(0);
  const F pairs = (magnitude(whole) + flip) * splat<F>(0.5);
  const auto is_inexact = (steps != whole) | ((whole == zero) & (x != zero));
  return is_inexact & (Lanes<F>::truncate(pairs) == pairs)
             ? whole + with_sign_of(splat<F>(1), steps)
             : whole;
}

// `steps` is x over the grid's step there. It may have underflowed to zero where x has not, so the
// directed modes look at x too. The sign of zero is kept.
template <class F, class Threshold>
FB_INLINE F round_steps(Rounding rounding, F steps, F x, Threshold threshold) {
  if (rounding == Rounding::kNearestEven) return Lanes<F>::nearest_whole(steps);
  if (rounding == Rounding::kOdd) return round_steps_to_odd(steps, x, splat<F>(0));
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
      return reaches(magnitude(rest), threshold) ? away : whole;
    default:
      return whole;
  }
}

FB_INLINE bool rounds_outward(Rounding rounding) {
  return rounding == Rounding::kNearestAway || rounding == Rounding::kStochastic;
}

// Rounds a magnitude to a multiple of `step`, outward if its fraction reaches the threshold.
template <class F, class Threshold>
FB_INLINE F round_at(F size, F step, Threshold threshold) {
  const F steps = size * bit_cast<F>(2 * bits_of(splat<F>(1)) - bits_of(step));
  const F whole = Lanes<F>::truncate(steps);
  return (reaches(steps - whole, threshold) ? whole + splat<F>(1) : whole) * step;
}

#ifdef __CUDACC__
// A GPU can truncate in the same instruction that adds, which saves the comparison.
FB_INLINE float chop(float size, float step) {
  return fmaf(step, -0x1p23f, __fmaf_rz(step, 0x1p23f, size));
}

FB_INLINE float round_at(float size, float step, FirstBits<float> random) {
  const float nudged = __fmaf_rz(random.share(), step, size), rounded = chop(nudged, step);
  // Where `nudged` has too few digits to show a doubt, `size` has none for later bits to carry.
  random.doubt->raise_if(fmaf(step, 0x1p-16f - 1, nudged) >= rounded);
  return rounded;
}
#endif

// Rounds a magnitude to a multiple of `step`, in those two modes. The step is a power of two from
// 2^-100 to 2^100, and the result is exact below 2^23 steps.
template <class F, class Threshold>
FB_INLINE F round_outward(Rounding rounding, F size, F step, Threshold threshold) {
  if (rounding == Rounding::kStochastic) return round_at(size, step, threshold);
#ifdef __CUDACC__
  if constexpr (sizeof(F) == 4) return chop(__fmaf_rz(0.5f, step, size), step);
#endif
  return round_at(size, step, splat<F>(0.5));
}

// Returns the magnitude that a float format clamps to before it rounds. Unless the format
// saturates, that magnitude overflows in every mode. The grid must reach that far.
FB_INLINE double clamped_size(const Codec& codec) {
  return codec.overflow == Overflow::kSaturate ? codec.highest : 2 * codec.highest;
}

template <class F>
FB_INLINE F special_size(const Codec& codec) {
  return codec.overflow == Overflow::kInfinity ? infinity<F>() : not_a_number<F>();
}

// Applies the overflow rule to such a magnitude, once it has been rounded to nearest or
// stochastically.
template <class F>
FB_INLINE F limit_size(const Codec& codec, F rounded) {
  if (codec.overflow == Overflow::kSaturate) return rounded;
  return rounded > splat<F>(codec.highest) ? special_size<F>(codec) : rounded;
}

FB_INLINE bool reads_parity(Rounding rounding) {
  return rounding == Rounding::kNearestEven || rounding == Rounding::kOdd;
}

// With no mantissa bits both neighbours are powers of two, and those two modes must tell the even
// code from the exponent. `lower_is_even` is 1 where the binade's own code is even, else 0.
template <class F>
FB_INLINE F round_by_parity(Rounding rounding, F steps, F x, F lower_is_even) {
  if (rounding == Rounding::kOdd) return round_steps_to_odd(steps, x, lower_is_even);
  const F size = Lanes<F>::nearest_whole(magnitude(steps) - lower_is_even) + lower_is_even;
  return with_sign_of(size, steps);
}

}  // namespace fewbits::numeric
