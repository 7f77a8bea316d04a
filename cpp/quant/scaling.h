// Every scheme scales by this one procedure (docs/schemes.md), which both the host compiler and
// NVRTC build. Each operation here is one IEEE float32 operation, and their order matters.
#pragma once

#include "numeric/bit_stream.h"
#include "numeric/convert.h"
#include "numeric/storage.h"

namespace fewbits::quant {

using namespace numeric;

enum class Rule : int32_t { kNearest, kRceil, kFloor, kCeil, kEven };
enum class ZeroPoint : int32_t { kNone, kBeforeRounding, kAfterRounding };

struct Scaling {
  bool is_scaled;
  bool has_global;
  bool searches;  // the mse rule, which starts from `rule`
  Rule rule;
  ZeroPoint zero_point;
  float target;  // M, where a block's largest magnitude goes
  int32_t target_exponent;
  float global_target;  // M times the largest inner scale
  float floor;          // the least scale that is derived
  Infinities infinities;
  bool reports_overflow;  // a derived scale that its format cannot reach becomes NaN
  Codec format;           // of the scales, rounding up or to nearest as the rule says
};

// This is the range of a block's elements. Without a zero point, `highest` is the largest magnitude
// and `lowest` is not used. A NaN among the elements makes at least one of the two NaN.
template <class F>
struct Range {
  F lowest;
  F highest;
};

// A block decodes as (q - zero) * scale; the scale includes the global one.
template <class F>
struct Affine {
  F scale;
  F zero;
};

// Keys are integers that sort as the floats do, with -0 below +0 and NaNs at the two ends. The key
// of -x is ~key.
template <class F>
FB_INLINE IntOf<F> ordered_key(F x) {
  return bits_of(x) ^ ((bits_of(x) >> 31) & 0x7fffffff);
}

template <class F>
FB_INLINE F from_ordered_key(IntOf<F> key) {
  return bit_cast<F>(key ^ ((key >> 31) & 0x7fffffff));
}

template <class F>
FB_INLINE auto is_finite(F x) {
  return magnitude(x) < infinity<F>();
}

FB_INLINE bool is_power_of_two(const Scaling& scaling) { return !scaling.format.has_zero; }

FB_INLINE float derive_global(float target, float largest) {
  const float global = clamp(largest / target, 0x1p-126f, largest_float(FloatType::kFloat32));
  return is_finite(largest) ? global : not_a_number<float>();
}

// Multiplies a block's stored scale by the global one. The product is kept finite, or zero would
// decode to NaN.
template <class F>
FB_INLINE F full_scale(const Scaling& scaling, F global, F stored) {
  if (!scaling.has_global) return stored;
  return Lanes<F>::at_most(global * stored, splat<F>(largest_float(FloatType::kFloat32)));
}

// Returns x / scale, or x * 0 if the scale is zero.
template <class F>
FB_INLINE F divide(F x, F scale) {
  return x / (scale == splat<F>(0) ? infinity<F>() : scale);
}

// An e8m0 scale's code is the exponent field of its float32, except for 2^-127.
template <class F>
FB_INLINE F from_e8m0(IntOf<F> code) {
  return bit_cast<F>(greater(code << 23, splat_int<F>(1 << 22)));
}

// Rounds size / 2^shift to a power of two by the rule. `size` may be subnormal.
template <class F>
FB_INLINE F round_to_e8m0(Rule rule, F size, int shift, int kept_mantissa) {
  const int32_t carry = rule == Rule::kFloor  ? 0
                        : rule == Rule::kEven ? (1 << 22) >> kept_mantissa
                                              : (1 << 23) - 1;
  IntOf<F> code = ((bits_of(size) + carry) >> 23) - shift;
  // A shift of 2 or more sends every subnormal to the lowest code as it is.
  if (shift < 2) {
    const IntOf<F> lifted = ((bits_of(size * 0x1p24f) + carry) >> 23) - (shift + 24);
    code = size < power_of_two<F>(-126) ? lifted : code;
    code = size == splat<F>(0) ? splat_int<F>(0) : code;
  }
  return from_e8m0<F>(lesser(greater(code, splat_int<F>(0)), splat_int<F>(254)));
}

// Rounds a scale, which must not be negative, to the format that it is stored in.
template <class F>
FB_INLINE F round_scale(const Scaling& scaling, Rule rule, F wanted) {
  wanted = Lanes<F>::at_most(wanted, splat<F>(scaling.format.highest));
  if (is_power_of_two(scaling)) return round_to_e8m0(rule, wanted, 0, 0);
  const Codec& format = scaling.format;
  if (minifloat::rounds_by_adding<F>(format)) {
    return minifloat::round_by_adding(format, wanted, minifloat::power_below(format, wanted));
  }
  return format.bits == 32 ? wanted : minifloat::round(format, wanted, wanted);
}

template <class F>
FB_INLINE auto is_finite(const Scaling& scaling, Range<F> range) {
  const F lowest = scaling.zero_point == ZeroPoint::kNone ? range.highest : range.lowest;
  return is_finite(lowest) & is_finite(range.highest);
}

template <class F>
FB_INLINE F derive_scale(const Scaling& scaling, const Codec& element, Range<F> range, F global) {
  F scale;
  if (scaling.rule >= Rule::kFloor) {
    const F size = scaling.has_global ? divide(range.highest, global) : range.highest;
    scale = round_to_e8m0(scaling.rule, size, scaling.target_exponent, element.mantissa);
  } else {
    F wanted;
    if (scaling.zero_point == ZeroPoint::kNone) {
      wanted = range.highest / scaling.target;
    } else {
      const F low = Lanes<F>::at_most(range.lowest, splat<F>(0));
      const F high = Lanes<F>::at_least(range.highest, splat<F>(0));
      const F steps = splat<F>(element.highest - element.lowest);
      wanted = high - low == infinity<F>() ? high / steps - low / steps : (high - low) / steps;
    }
    if (scaling.has_global) wanted = divide(wanted, global);
    scale = round_scale(scaling, scaling.rule, Lanes<F>::at_least(wanted, splat<F>(scaling.floor)));
    if (scaling.reports_overflow) {
      scale = wanted > splat<F>(scaling.format.highest) ? not_a_number<F>() : scale;
    }
  }
  if (scaling.has_global) scale = global != global ? global : scale;
  return is_finite(scaling, range) ? scale : not_a_number<F>();
}

// The kernels cannot raise, so a given scale that is negative is stored as NaN.
template <class F>
FB_INLINE F accept_scale(const Scaling& scaling, F given) {
  return given >= splat<F>(0) ? round_scale(scaling, scaling.rule, magnitude(given))
                              : not_a_number<F>();
}

template <class F>
FB_INLINE F derive_zero(const Codec& element, Range<F> range, F scale) {
  const F lowest = splat<F>(element.lowest);
  const F wanted = lowest - divide(Lanes<F>::at_most(range.lowest, splat<F>(0)), scale);
  const F zero = clamp(Lanes<F>::nearest_whole(wanted), lowest, splat<F>(element.highest));
  const auto has_low = is_finite(range.lowest), has_high = is_finite(range.highest);
  const auto is_known = (zero == zero) & has_low & has_high;
  return is_known ? zero + splat<F>(0) : splat<F>(0);
}

template <class F>
FB_INLINE IntOf<F> scale_code(const Scaling& scaling, F scale) {
  const IntOf<F> code = is_power_of_two(scaling)
                            ? bits_of(scale) >> 23
                            : minifloat::code_of(scaling.format, magnitude(scale));
  return scale != scale ? splat_int<F>(scaling.format.nan_code) : code;
}

template <class F>
FB_INLINE F scale_value(const Scaling& scaling, IntOf<F> code) {
  if (is_power_of_two(scaling)) return code == 255 ? not_a_number<F>() : from_e8m0<F>(code);
  if (minifloat::shares_exponents<F>(scaling.format)) {
    return bit_cast<F>(code << (32 - scaling.format.bits));
  }
  return minifloat::value_of<F>(scaling.format, code);
}

// Returns the number that the element format is to round, given the quotient t.
template <class F, class Threshold>
FB_INLINE F add_zero_point(const Codec& element, ZeroPoint mode, F t, F zero, Threshold threshold) {
  if (mode == ZeroPoint::kNone) return t;
  return (mode == ZeroPoint::kAfterRounding ? integer::round(element, t, threshold) : t) + zero;
}

// Returns the code of a quotient. Under a derived scale only a whole block can be NaN, and the
// caller deals with that.
template <class F, class Threshold>
FB_INLINE IntOf<F> encode_quotient(const Codec& element, ZeroPoint mode, bool is_derived, F t,
                                   F zero, Threshold threshold) {
  if (!is_derived && mode != ZeroPoint::kNone) t = t != t ? splat<F>(0) : t;
  t = add_zero_point(element, mode, t, zero, threshold);
  return is_derived ? encode_number(element, t, threshold) : encode(element, t, threshold);
}

template <class F>
FB_INLINE F apply_scale(ZeroPoint mode, F value, Affine<F> affine) {
  return (mode == ZeroPoint::kNone ? value : value - affine.zero) * affine.scale;
}

// y is what apply_scale made of `value`. Unless one of its factors is special, it stops at
// `largest`, so that a finite code stays finite in the result's type.
template <class F>
FB_INLINE F keep_finite(F y, F value, F scale, float largest) {
  return is_finite(value) & is_finite(scale) ? clamp(y, splat<F>(-largest), splat<F>(largest)) : y;
}

// No scale of less than this magnitude needs keep_finite.
FB_INLINE float safe_scale(const Codec& element, bool has_float_zeros, float largest) {
  // A zero point lies within the width of the codes, which may be more than their range.
  const double zeros =
      element.kind == Kind::kInteger ? power_of_two<double>(element.bits - element.fraction) : 0;
  const double reach = greater(greater(element.highest, -element.lowest), zeros);
  return has_float_zeros ? 0 : static_cast<float>(largest / greater(2 * reach, 1.0));
}

}  // namespace fewbits::quant
