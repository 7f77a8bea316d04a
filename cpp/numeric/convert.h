// Converts numbers to a format's values and codes, and back. Every back end runs this one
// definition. A code lies in the low bits of its lane, and the other bits are zero. Only stochastic
// rounding reads `threshold`, which is one of the two kinds in stochastic.h.
#pragma once

#include "numeric/hifloat8.h"
#include "numeric/integer.h"
#include "numeric/minifloat.h"
#include "numeric/table.h"

namespace fewbits::numeric {

// Rounds without regard to the format's ends.
template <class F, class Threshold>
FB_INLINE F round_to_grid(const Codec& codec, F x, Threshold threshold) {
  switch (codec.kind) {
    case Kind::kMinifloat:
      return minifloat::round(codec, x, threshold);
    case Kind::kInteger:
      return integer::round(codec, x, threshold);
    case Kind::kHiFloat8:
      return hifloat8::round(codec, x, threshold);
    default:
      return table::round(codec, x, threshold);
  }
}

template <class F>
FB_INLINE auto is_out_of_range(const Codec& codec, F rounded) {
  const F lowest = splat<F>(codec.lowest), highest = splat<F>(codec.highest);
  return (rounded < lowest) | (rounded > highest);
}

// Applies overflow="special" to `rounded`, which is what x was rounded to.
template <class F>
FB_INLINE F overflow_to_special(const Codec& codec, F rounded, F saturated, F x) {
  const bool is_inward =
      codec.rounding == Rounding::kTowardZero || codec.rounding == Rounding::kOdd;
  if (is_inward && codec.is_signed) {
    // Only infinity overflows, so the rest of this comes to two instructions.
    const F special = codec.overflow == Overflow::kInfinity ? x : not_a_number<F>();
    return magnitude(x) == infinity<F>() ? special : saturated;
  }
  const F zero = splat<F>(0);
  F special = not_a_number<F>();
  if (codec.overflow == Overflow::kInfinity) {
    special = codec.is_signed ? with_sign_of(infinity<F>(), x) : x > zero ? infinity<F>() : special;
  }
  // As in IEEE 754, a finite number rounded toward the inside stops at the end.
  const F inward = magnitude(x) == infinity<F>() ? special : saturated;
  if (is_inward) special = inward;
  if (codec.rounding == Rounding::kUp) special = x < zero ? inward : special;
  if (codec.rounding == Rounding::kDown) special = x > zero ? inward : special;
  if (codec.kind == Kind::kMinifloat && !codec.has_zero) {
    // A tiny positive number does not overflow. Only zero and negative numbers have no value near
    // them.
    special = x <= zero ? not_a_number<F>() : x < saturated ? saturated : special;
  }
  if (!codec.is_signed && codec.nan_code == kNoCode) special = x < zero ? saturated : special;
  return is_out_of_range(codec, rounded) ? special : saturated;
}

// Brings `rounded`, the result of round_to_grid on x, among the format's values. NaN stays.
template <class F>
FB_INLINE F limit(const Codec& codec, F rounded, F x) {
  if (codec.overflow == Overflow::kUnbounded) return rounded;
  F value = clamp(rounded, splat<F>(codec.lowest), splat<F>(codec.highest));
  const bool is_float = codec.kind == Kind::kMinifloat || codec.kind == Kind::kHiFloat8;
  if (is_float && !codec.has_negative_zero) value = value + splat<F>(0);
  if (codec.overflow == Overflow::kSaturate) return value;
  if (codec.overflow == Overflow::kWrap) {
    return magnitude(x) < infinity<F>() ? integer::wrap(codec, rounded) : value;
  }
  return overflow_to_special(codec, rounded, value, x);
}

template <class F, class Threshold>
FB_INLINE F round_to_format(const Codec& codec, F x, Threshold threshold) {
  const bool is_outward = rounds_outward(codec.rounding);
  if (minifloat::has_common_grid(codec) &&
      (is_outward || codec.rounding == Rounding::kNearestEven)) {
    return minifloat::round_common(codec, x, threshold);
  }
  if (codec.kind == Kind::kHiFloat8 && codec.overflow != Overflow::kUnbounded && is_outward) {
    return hifloat8::round_common(codec, x, threshold);
  }
  return limit(codec, round_to_grid(codec, x, threshold), x);
}

// Returns the code that x rounds to, for a codec that saturates. The code of a NaN is arbitrary.
template <class F, class Threshold>
FB_INLINE IntOf<F> encode_number(const Codec& codec, F x, Threshold threshold) {
  if (codec.kind == Kind::kTable) {
    return Lanes<F>::lookup(codec.table.code_of_rank, table::rank_of(codec, x, threshold));
  }
  if (minifloat::is_common(codec) && codec.rounding == Rounding::kNearestEven) {
    return minifloat::encode_common(codec, x);
  }
  if (codec.kind == Kind::kInteger && codec.overflow == Overflow::kSaturate &&
      codec.rounding == Rounding::kNearestEven && integer::fits_anchor<F>(codec)) {
    // The sum that finds the code also rounds.
    return integer::code_of(codec, clamp(x, splat<F>(codec.lowest), splat<F>(codec.highest)));
  }
  const F value = round_to_format(codec, x, threshold);
  if (codec.kind == Kind::kMinifloat) return minifloat::code_of(codec, value);
  if (codec.kind == Kind::kInteger) return integer::code_of(codec, value);
  return hifloat8::code_of(codec, value);
}

// Returns the code that x rounds to. NaN takes the NaN code, or that of zero if there is none.
template <class F, class Threshold>
FB_INLINE IntOf<F> encode(const Codec& codec, F x, Threshold threshold) {
  if (codec.nan_code == kNoCode) x = x != x ? splat<F>(0) : x;
  IntOf<F> code = encode_number(codec, x, threshold);
  if (codec.kind == Kind::kInteger) return code;
  const F value = codec.overflow == Overflow::kSaturate ? x : round_to_format(codec, x, threshold);
  if (codec.overflow == Overflow::kInfinity) {
    code = value == infinity<F>() ? splat_int<F>(codec.infinity_code) : code;
    const auto negative_infinity = splat_int<F>(codec.negative_infinity_code);
    code = value == -infinity<F>() ? negative_infinity : code;
  }
  if (codec.nan_code != kNoCode) code = value != value ? splat_int<F>(codec.nan_code) : code;
  return code;
}

// `value` is what `input`, or its quotient by a scale, was rounded to.
template <class F>
FB_INLINE F restore_infinity(const Codec& codec, Infinities mode, F value, F input) {
  if (mode == Infinities::kOverflow) return value;
  const bool has_both = codec.is_signed || mode == Infinities::kPropagate;
  return (has_both ? magnitude(input) : input) == infinity<F>() ? input : value;
}

// Does the same for a code.
template <class F>
FB_INLINE IntOf<F> restore_infinity_code(const Codec& codec, Infinities mode, IntOf<F> code,
                                         F input) {
  if (mode == Infinities::kOverflow) return code;
  const int32_t substitute = mode == Infinities::kPropagate ? codec.nan_code : kNoCode;
  const int32_t above = codec.infinity_code, below = codec.negative_infinity_code;
  if (const int32_t kept = above == kNoCode ? substitute : above; kept != kNoCode) {
    code = input == infinity<F>() ? splat_int<F>(kept) : code;
  }
  if (const int32_t kept = below == kNoCode ? substitute : below; kept != kNoCode) {
    code = input == -infinity<F>() ? splat_int<F>(kept) : code;
  }
  return code;
}

template <class F>
FB_INLINE F decode(const Codec& codec, IntOf<F> code) {
  switch (codec.kind) {
    case Kind::kMinifloat:
      return minifloat::value_of<F>(codec, code);
    case Kind::kInteger:
      return integer::value_of<F>(codec, code);
    case Kind::kHiFloat8:
      return hifloat8::value_of<F>(codec, code);
    default:
      return table::value_of<F>(codec, code);
  }
}

}  // namespace fewbits::numeric
