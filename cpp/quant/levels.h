// Schemes with nested levels, biases or a rule that fits its scales take this procedure
// (docs/levels.md), which both the host compiler and NVRTC build. Each finest block gets an ideal
// scale and bias. The levels are then chosen from the coarsest to the finest, each under the
// product of those above it. Each operation here is one IEEE float32 operation, and their order
// matters.
#pragma once

#include "quant/operands.h"

namespace fewbits::quant {

inline constexpr int kMostLevels = 3;
inline constexpr int kMoves = 16;

// This says what a finest block's scale is made from.
enum class Fit : int32_t { kLargest, kSignedLargest, kRange, kMean };

// The makers of two families of formats multiply by a reciprocal, so their bits need that too.
enum class Division : int32_t {
  kExact,
  kGgml,  // Elements take the float32 reciprocal of the scale before it was rounded.
  kHif,   // Every divisor's reciprocal, and every ideal scale, is rounded to bfloat16.
};

// Some tables, such as HiF4's scales, are a range of positive floats with a short mantissa. Code c
// then has the bits of float32 first + (c << shift), up to `last`, and any later code is NaN.
struct FloatRange {
  int32_t shift;  // It is 0 for any other format.
  int32_t first, last;
};

struct Level {
  Codec format;  // It rounds up or to nearest, as the rule says.
  bool is_e8m0;
  Rule rule;
  float target;  // A block's reach over this is its ideal number, before the levels above.
  int32_t target_exponent;
  float floor;  // the least magnitude that is derived
  float sign;   // of an upper level
  bool reports_overflow;
  FloatRange range;
};

// Both arrays go from the finest level to the coarsest, and leave the global scale out.
struct Nesting {
  int32_t scale_count, bias_count;
  Level scales[kMostLevels], biases[kMostLevels];
  Fit fit;
  Division division;
  bool has_global;
  float global_target;
  bool has_zero_point;
  bool includes_zero;   // Biases cannot be positive, so a block's range is widened to hold 0.
  float long_end_sign;  // of the element of greatest magnitude
  float nudge;  // Adding this and taking it away again rounds a quotient as ggml's sum does.
  float blank;  // the value of code 0, which the elements of a NaN block take

  // The rest is for level_search.h.
  int32_t tries;  // least-squares candidates: 0, 16 or 32
  float inverse_ends[2];
  float factors[kMoves];
  int32_t moves;  // candidates among the stored codes, or 0
  int32_t scale_moves[kMoves], bias_moves[kMoves];
  float second_target;  // of the rule fouroversix, or 0

  FB_INLINE constexpr bool has_offsets() const { return has_zero_point || bias_count > 0; }
  FB_INLINE constexpr bool needs_lowest() const {
    return fit == Fit::kRange || fit == Fit::kSignedLargest || tries > 0;
  }
};

// This is one level of one tensor. Its Blocking cuts the tensor's elements.
struct LevelBuffer {
  Blocking blocking;
  uint8_t* codes;  // It is null in a fake quantization.
};

struct LevelBuffers {
  LevelBuffer scales[kMostLevels], biases[kMostLevels];
};

// Returns the grid of the fine blocks, as the coarse blocks cut it.
FB_INLINE Blocking over(const Blocking& fine, const Blocking& coarse) {
  Blocking blocking = coarse;
  FB_UNROLL
  for (int axis = 0; axis < 3; ++axis) {
    blocking.sizes[axis] = fine.grid[axis];
    blocking.block[axis] = ceil_div(coarse.block[axis], fine.block[axis]);
  }
  blocking.row_length = fine.blocks();
  return blocking;
}

// A block's ideal scale is its reach over the finest level's target.
template <class F>
struct Ideal {
  F reach, bias;
};

template <class F>
FB_INLINE F round_to_bfloat16(F x) {
  return from_bfloat16<F>(to_bfloat16(x));
}

template <class F>
FB_INLINE F reciprocal(F x) {
  return divide(splat<F>(1), x);
}

template <class F>
FB_INLINE F quotient(const Nesting& nesting, F x, F divisor) {
  if (nesting.division != Division::kHif) return divide(x, divisor);
  return x * round_to_bfloat16(reciprocal(divisor));
}

// Multiplies a level's number by the product of those above it. The result is kept finite, or zero
// would decode to NaN.
template <class F>
FB_INLINE F under(F above, F value) {
  const F largest = splat<F>(largest_float(FloatType::kFloat32));
  return clamp(above * value, -largest, largest);
}

template <class F>
FB_INLINE Range<F> widened(const Nesting& nesting, Range<F> range) {
  if (nesting.has_zero_point || nesting.includes_zero) {
    range.lowest = Lanes<F>::at_most(range.lowest, splat<F>(0));
  }
  if (nesting.has_zero_point) range.highest = Lanes<F>::at_least(range.highest, splat<F>(0));
  return range;
}

// Under Fit::kSignedLargest, the caller must settle a block whose two ends have the same magnitude.
template <class F>
FB_INLINE Ideal<F> fit_range(const Nesting& nesting, const Codec& element, Range<F> range) {
  if (!nesting.needs_lowest()) return {range.highest, splat<F>(0)};
  const auto is_known = is_finite(range.lowest) & is_finite(range.highest);
  // Back ends may differ in which zero they take for an end.
  range = {range.lowest + splat<F>(0), range.highest + splat<F>(0)};
  F reach = greater(magnitude(range.lowest), magnitude(range.highest)), bias = splat<F>(0);
  if (nesting.fit == Fit::kSignedLargest) {
    reach = (-range.lowest > range.highest ? range.lowest : range.highest) * nesting.long_end_sign;
  } else if (nesting.fit == Fit::kRange) {
    range = widened(nesting, range);
    reach = Lanes<F>::at_most(range.highest - range.lowest,
                              splat<F>(largest_float(FloatType::kFloat32)));
    bias = range.lowest;
    if (element.lowest != 0) bias = bias - reach / nesting.scales[0].target * float(element.lowest);
  }
  return {is_known ? reach : not_a_number<F>(), is_known ? bias : not_a_number<F>()};
}

// Returns where element `index` of a block lies in the tensor, counting in row-major order.
FB_INLINE int64_t element_in(const Blocking& blocking, const Box& box, int64_t index) {
  if (box.sizes[0] * box.sizes[1] == 1) return box.first + index;
  const int64_t row = index / box.sizes[2];
  return box.first +
         (row / box.sizes[1] * blocking.sizes[1] + row % box.sizes[1]) * blocking.sizes[2] +
         index % box.sizes[2];
}

FB_INLINE int64_t count_of(const Box& box) { return box.sizes[0] * box.sizes[1] * box.sizes[2]; }

// Returns the reach of a block whose two ends have this magnitude. The first one counts.
FB_INLINE float settle_tie(const Nesting& nesting, const Operands& operands, int64_t block,
                           float size) {
  const Box box = box_of(operands.blocking, block);
  float x = size;
  for (int64_t index = 0; index < count_of(box); ++index) {
    x = load_float<float>(operands.input_type, operands.input,
                          element_in(operands.blocking, box, index));
    if (magnitude(x) == size) break;
  }
  return x * nesting.long_end_sign;
}

// A mean is summed in runs of this many terms, then those sums are, and so on.
inline constexpr int kSummedRun = 64;

// Each magnitude is multiplied by this power of two, so that no sum overflows.
FB_INLINE float mean_unit(const Blocking& blocking) {
  float unit = 1;
  for (int64_t n = blocking.block[0] * blocking.block[1] * blocking.block[2]; n > 0; n /= 2)
    unit /= 2;
  return unit;
}

FB_INLINE float sum_of_magnitudes(const Operands& operands, float unit, int64_t block,
                                  int64_t run) {
  const Box box = box_of(operands.blocking, block);
  float sum = 0;
  for (int64_t i = run * kSummedRun; i < lesser(count_of(box), (run + 1) * kSummedRun); ++i) {
    const int64_t index = element_in(operands.blocking, box, i);
    sum += magnitude(load_float<float>(operands.input_type, operands.input, index)) * unit;
  }
  return sum;
}

FB_INLINE float sum_of_run(const float* terms, int64_t count, int64_t run) {
  float sum = 0;
  for (int64_t i = run * kSummedRun; i < lesser(count, (run + 1) * kSummedRun); ++i)
    sum += terms[i];
  return sum;
}

FB_INLINE float mean_of(const Blocking& blocking, float unit, int64_t block, float sum) {
  return sum / (static_cast<float>(count_of(box_of(blocking, block))) * unit);
}

template <class F>
FB_INLINE F level_value(const Level& level, IntOf<F> code) {
  const Codec& format = level.format;
  if (level.is_e8m0) return code == 255 ? not_a_number<F>() : from_e8m0<F>(code);
  if (format.kind == Kind::kMinifloat && format.bits == 32) return bit_cast<F>(code);
  if (const FloatRange& range = level.range; range.shift > 0) {
    return code > range.last ? not_a_number<F>() : bit_cast<F>((code << range.shift) + range.first);
  }
  // A micro-exponent is too common to take a look-up.
  if (format.kind == Kind::kTable && format.bits == 1) {
    const float* values = format.table.value_of_code;
    return (code & 1) != 0 ? splat<F>(values[1]) : splat<F>(values[0]);
  }
  return decode<F>(format, code);
}

template <class F>
FB_INLINE IntOf<F> level_code(const Level& level, F wanted) {
  const Codec& format = level.format;
  if (level.is_e8m0) {
    const Rule rule = level.rule == Rule::kNearest ? Rule::kEven : level.rule;
    const F size = clamp(wanted, splat<F>(0), splat<F>(format.highest));
    return bits_of(round_to_e8m0(rule, size, 0, 0)) >> 23;
  }
  if (format.kind == Kind::kMinifloat && format.bits == 32) {
    return bits_of(clamp(wanted, splat<F>(format.lowest), splat<F>(format.highest)));
  }
  if (const FloatRange& range = level.range; range.shift > 0) {
    const IntOf<F> above =
        bits_of(clamp(wanted, splat<F>(format.lowest), splat<F>(format.highest))) - range.first;
    const int32_t step = 1 << range.shift;
    if (level.rule == Rule::kRceil) return (above + (step - 1)) >> range.shift;
    return (above + (step / 2 - 1) + ((above >> range.shift) & 1)) >> range.shift;
  }
  if (level.rule == Rule::kRceil && format.lowest < 0) {
    const F size = magnitude(wanted);
    wanted = with_sign_of(magnitude(round_to_format(format, size, size)), wanted);
  }
  if (format.kind == Kind::kTable && format.bits == 1) {
    const int32_t* codes = format.table.code_of_rank;
    return wanted >= format.table.float_thresholds[1] ? splat_int<F>(codes[1])
                                                      : splat_int<F>(codes[0]);
  }
  return encode_number(format, wanted, wanted);
}

template <class F>
struct Chosen {
  IntOf<F> code;
  F product;  // of this level and those above it
};

// For an upper level, `reach` is the largest magnitude among those of the finest blocks under it.
template <class F>
FB_INLINE Chosen<F> choose_level(const Nesting& nesting, const Level& level, const Codec& element,
                                 bool is_upper, F reach, F above) {
  const F divisor = is_upper ? magnitude(above) : above;
  auto is_known = is_finite(reach) & (above == above);
  F wanted;
  if (level.rule >= Rule::kFloor) {
    const F size = Lanes<F>::at_most(quotient(nesting, magnitude(reach), magnitude(above)),
                                     splat<F>(largest_float(FloatType::kFloat32)));
    wanted = round_to_e8m0(level.rule, size, level.target_exponent, element.mantissa);
  } else {
    wanted = quotient(nesting, quotient(nesting, reach, splat<F>(level.target)), divisor);
    if (nesting.division == Division::kHif) wanted = round_to_bfloat16(wanted);
    if (level.reports_overflow)
      is_known = is_known & (magnitude(wanted) <= float(level.format.highest));
    wanted = with_sign_of(Lanes<F>::at_least(magnitude(wanted), splat<F>(level.floor)), wanted);
    wanted = wanted * level.sign;
  }
  const IntOf<F> code = level_code(level, is_known ? wanted : splat<F>(1));
  const int32_t unknown = level.format.nan_code == kNoCode ? 0 : level.format.nan_code;
  return {is_known ? code : splat_int<F>(unknown),
          is_known ? under(above, level_value<F>(level, code)) : not_a_number<F>()};
}

// These are a finest block's numbers. Its elements decode as (q - zero) * scale + bias.
template <class F>
struct BlockFactors {
  F scale, bias, zero;
  // Unless the division is exact, an element's quotient is (x - shift) * inverse.
  F shift, inverse;
};

template <class F>
FB_INLINE void set_reciprocal(const Nesting& nesting, Ideal<F> ideal, BlockFactors<F>& factors) {
  if (nesting.division == Division::kHif) {
    // Subtracting -0 turns an input of -0 into +0.
    factors.shift = -splat<F>(0);
    factors.inverse = round_to_bfloat16(reciprocal(factors.scale));
  } else if (nesting.division == Division::kGgml) {
    // What its format could not hold was clamped, and then only the stored number will do.
    const Level& level = nesting.scales[0];
    const F scale = ideal.reach / level.target;
    const auto fits = magnitude(scale) <= float(level.format.highest);
    factors.inverse = reciprocal(fits ? scale : factors.scale);
    factors.shift = factors.bias;
    if (nesting.bias_count > 0) {
      const float highest = nesting.biases[0].format.highest;
      factors.shift = magnitude(ideal.bias) <= highest ? ideal.bias : factors.bias;
    }
  }
}

// Returns the number that the element format is to round.
template <class F>
FB_INLINE F to_element(const Nesting& nesting, F x, const BlockFactors<F>& factors) {
  F t;
  if (nesting.division == Division::kExact) {
    t = divide(nesting.bias_count > 0 ? x - factors.bias : x, factors.scale);
  } else {
    t = (x - factors.shift) * factors.inverse;
    if (nesting.nudge != 0) t = (t + nesting.nudge) - nesting.nudge;
  }
  if (nesting.has_zero_point) t = t + factors.zero;
  return t != t ? splat<F>(nesting.blank) : t;
}

// Unless a factor is special, the result stops at `largest`, so that it is finite in its type.
template <class F>
FB_INLINE F from_element(const Nesting& nesting, F value, const BlockFactors<F>& factors,
                         float largest) {
  F y = (nesting.has_zero_point ? value - factors.zero : value) * factors.scale;
  auto is_ordinary = is_finite(value);
  if (nesting.bias_count > 0)
    y = y + factors.bias, is_ordinary = is_ordinary & is_finite(factors.bias);
  return is_ordinary ? clamp(y, splat<F>(-largest), splat<F>(largest)) : y;
}

}  // namespace fewbits::quant
