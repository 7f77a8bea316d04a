// This is the arithmetic of a simulated accumulator, for every back end. It is defined as:
//
//   sum = 0
//   for each chunk of products, in rising order of k:
//     partial = the chunk's products, added one after another in float64
//     sum = round(sum + partial), with the addition exact
//
// The exact addition is one that rounds to odd: what is cut off sets the last bit. A format with
// two digits fewer then rounds the result as it would the exact sum, in every mode.
#pragma once

#include "gemm/epilogue.h"
#include "numeric/philox.h"

namespace fewbits::gemm {

// Adding to this changes nothing, not even the sign of a zero.
inline constexpr double kEmptyPartial = -0.0;

// One call of Philox serves this many roundings of one element.
inline constexpr int kRoundingsPerDraw = 8;

template <class F>
FB_INLINE F add_to_odd(F x, F y) {
  using Int = numeric::IntOf<F>;
  // This is Knuth's two-sum. Where the sum is not finite, the error is NaN.
  const F sum = x + y, y_share = sum - x;
  const F error = (x - (sum - y_share)) + (y - y_share);
  const Int bits = numeric::bits_of(sum);
  const Int went_outward =
      numeric::Lanes<F>::shift_in_zeros(bits ^ numeric::bits_of(error), 8 * sizeof(double) - 1);
  return numeric::magnitude(error) > numeric::splat<F>(0) ? bit_cast<F>((bits - went_outward) | 1)
                                                          : sum;
}

// F must be a lane type of doubles.
template <class F, class Threshold>
FB_INLINE F add_partial(const numeric::Codec& codec, F sum, F partial, Threshold threshold) {
  return numeric::round_to_format(codec, add_to_odd(sum, partial), threshold);
}

// Returns a * b + c, rounded to odd.
FB_INLINE float multiply_add_to_odd(float a, float b, float c) {
#ifdef __CUDACC__
  const float below = __fmaf_rd(a, b, c), above = __fmaf_ru(a, b, c);
  // The compiler would test the bit with two instructions, and this takes one.
  float odd;
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %1, 1; setp.ne.b32 p, t, 0; selp.f32 %0, %2, %3, p;}"
      : "=f"(odd)
      : "r"(bit_cast<uint32_t>(below)), "f"(below), "f"(above));
  return odd;
#else
  return round_to_odd(add_to_odd<double>(double{a} * b, c));
#endif
}

// Returns whether the elements have more digits than float32. Other elements count as their float32
// values.
FB_INLINE bool has_wide_terms(const Operand& operand) {
  const Element& element = operand.values.element;
  if (element.is_integer()) return element.bits > 24;
  if (element.storage == Storage::kCodes) return element.codec->needs_double;
  return element.storage == Storage::kFloat64;
}

template <class Real>
FB_INLINE Real accumulated_term(const Factor& operand, const BatchIndex& batch, int32_t i,
                                int32_t k) {
  if (has_wide_terms(operand)) return load_term<Real>(operand, batch, i, k).real;
  return load_term<float>(operand, batch, i, k).real;
}

// Returns Philox's counter for the first roundings of D[m, n]. No two elements share a draw.
FB_INLINE uint64_t first_draw(const Problem& problem, const BatchIndex& batch, int32_t m,
                              int32_t n) {
  const int32_t* shape = problem.batch_shape;
  const uint64_t matrix =
      problem.group_ends ? 0 : (batch.at[0] * shape[1] + batch.at[1]) * shape[2] + batch.at[2];
  const int64_t roundings = ceil_div(int64_t{problem.k}, problem.accumulator.chunk);
  return ((matrix * problem.m + m) * problem.n + n) * ceil_div(roundings, kRoundingsPerDraw);
}

// Returns the exact threshold of one of D[m, n]'s roundings, for when its first random bits do not
// decide it.
FB_INLINE double threshold_of(const Problem& problem, const BatchIndex& batch, int32_t m, int32_t n,
                              uint32_t rounding, int random_bits) {
  const uint64_t position = first_draw(problem, batch, m, n) * kRoundingsPerDraw + rounding;
  return numeric::threshold_at<double>(*problem.accumulator.seed, position, random_bits);
}

}  // namespace fewbits::gemm
