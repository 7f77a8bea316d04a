{#
These functions convert numbers to the element format's values and codes, and back, as
cpp/numeric defines it. Each kind of format supplies round_to_grid, code_of and decode.
#}
{% if IS_MINIFLOAT %}
fn round_to_grid(x: Real, random: u32) -> Real {
  let exponent = max(real_exponent(x), MIN_EXPONENT);
  let is_below_normals = !HAS_SUBNORMALS & (real_exponent(x) < MIN_EXPONENT);
  let grid = select(exponent - i32(MANTISSA), MIN_EXPONENT, is_below_normals);
  let even_is_odd = (MANTISSA == 0u) & (((exponent - MIN_EXPONENT + i32(!HAS_ZERO)) & 1) == 1);
  return real_round(x, grid, ROUNDING, even_is_odd, random);
}

fn code_of(value: Real) -> u32 {
  let size = real_to_code(value, MANTISSA, MIN_EXPONENT) - u32(!HAS_ZERO);
  return size | select(0u, SIGN_BIT, real_has_sign(value));
}

fn decode(code: u32) -> Real {
  return real_from_minifloat(
    code, SIGN_BIT, MANTISSA, MIN_EXPONENT, HAS_ZERO, HAS_SUBNORMALS, INFINITY_CODE, NAN_CODE
  );
}
{% endif %}

{% if IS_INTEGER %}
fn round_to_grid(x: Real, random: u32) -> Real {
  return real_round(x, -FRACTION, ROUNDING, false, random);
}

fn code_of(value: Real) -> u32 { return real_to_integer(value, -FRACTION) & CODE_MASK; }
fn decode(code: u32) -> Real { return real_from_integer(code, SIGN_BIT, -FRACTION); }
{% endif %}

{% if IS_HIFLOAT8 %}
// The mantissa narrows as the exponent moves away from zero, and is gone below 2^-15.
fn mantissa_at(exponent: i32) -> u32 {
  return u32(abs(exponent) < 4) + u32(abs(exponent) < 8) + u32(abs(exponent) < 16);
}

fn round_to_grid(x: Real, random: u32) -> Real {
  let exponent = clamp(real_exponent(x), -22, 15);
  let even_is_odd = (exponent < -15) & ((exponent & 1) == 1);
  return real_round(x, exponent - i32(mantissa_at(exponent)), ROUNDING, even_is_odd, random);
}

fn code_of(value: Real) -> u32 {
  let exponent = real_exponent(value);
  let reach = u32(abs(exponent));
  let width = mantissa_at(exponent);
  let mantissa = real_low(real_right(value, REAL_MANTISSA - width)) & ((1u << width) - 1u);
  let base = select(0x70u - 0x20u * width, 0x08u, reach < 2u);
  let below_one = select(0u, select(0x10u, 0x08u, reach < 2u), exponent < 0);
  let normal = base + below_one + (reach << width) + mantissa;
  let size = select(normal, u32(max(exponent + 23, 0)), exponent < -15);
  return size | select(0u, SIGN_BIT, real_has_sign(value));
}

fn decode(code: u32) -> Real {
  let body = code & 0x7fu;
  let width = 3u - u32(body >= 0x40u) - u32(body >= 0x60u);
  let reach = select(((body & 15u) + 16u) >> width, body >> 4u, body < 0x20u);
  let is_below_one = (body & select(0x10u, 0x08u, body < 0x20u)) != 0u;
  let exponent = select(i32(reach), -i32(reach), is_below_one);
  let mantissa = real_left(real_word(body & ((1u << width) - 1u)), REAL_MANTISSA - width);
  var size = real_power_of_two(exponent) | mantissa;
  if body < 8u { size = select(real_power_of_two(i32(body) - 23), Real(), body == 0u); }
  if body == INFINITY_CODE { size = REAL_INFINITY; }
  if code == NAN_CODE { size = ~REAL_SIGN; }
  return size | select(Real(), REAL_SIGN, body != code);
}
{% endif %}

{% if IS_TABLE %}
// `table` has six words for each code. A rank counts the distinct finite values in rising order.
fn decode(code: u32) -> Real { return single_to_real(table[6u * code]); }
fn code_of_rank(rank: u32) -> u32 { return table[6u * rank + 1u]; }
fn value_of_rank(rank: u32) -> Real { return single_to_real(table[6u * rank + 2u]); }

// Returns the least input that rounds to this rank or above, or NaN past the last rank.
fn single_threshold(rank: u32) -> Single { return table[6u * rank + 3u]; }
fn double_threshold(rank: u32) -> Double {
  return Double(table[6u * rank + 4u], table[6u * rank + 5u]);
}

fn rank_of(x: Real, random: u32) -> u32 {
  var rank = 0u;
  for (var stride = 1u << (BITS - 1u); stride > 0u; stride >>= 1u) {
    rank += select(0u, stride, real_reaches(x, real_threshold(rank + stride)));
  }
{% if IS_STOCHASTIC %}
  // The thresholds are those of rounding down, and the last value repeats to the array's end.
  let next = min(rank + 1u, CODE_MASK);
  var below = value_of_rank(rank);
  var above = value_of_rank(next);
  var point = x;
{% if HAS_HUGE_GAPS %}
  if !real_is_finite(real_subtract(above, below)) {
    below = real_halve(below);
    above = real_halve(above);
    point = real_halve(point);
  }
{% endif %}
  let is_negative = real_less(x, Real());
  let outward = real_subtract(select(point, above, is_negative), select(below, point, is_negative));
  let fraction = real_divide(outward, real_subtract(above, below));
  let places = u32(max(-real_last_place(fraction), 0));
  let goes_out = real_less(Real(), fraction) &
    ((real_exponent(fraction) >= 0) | real_carries(real_significand(fraction), places, random));
  rank = select(next, rank, goes_out == is_negative);
{% endif %}
  return rank;
}

// A value that overflows, or a NaN, is returned unchanged.
fn round_to_grid(x: Real, random: u32) -> Real {
  let is_in_reach = real_reaches(x, LEAST_INPUT) & real_reaches(MOST_INPUT, x);
  return select(x, value_of_rank(rank_of(x, random)), is_in_reach);
}
{% endif %}

fn is_out_of_range(rounded: Real) -> bool {
  return real_less(rounded, LOWEST) | real_less(HIGHEST, rounded);
}

fn saturated(rounded: Real) -> Real {
{% if HAS_BOTH_SIGNS %}
  let end = select(HIGHEST, LOWEST, real_has_sign(rounded));
  let value = select(rounded, end, real_under(end, rounded) & !real_is_nan(rounded));
{% else %}
  let value = real_clamp(rounded, LOWEST, HIGHEST);
{% endif %}
  return select(real_unsigned_zero(value), value, KEEPS_NEGATIVE_ZERO);
}

// Limits `rounded`, the result of round_to_grid on x, to the format's range. NaN stays NaN.
fn limit(rounded: Real, x: Real) -> Real {
  let value = saturated(rounded);
{% if SATURATES %}
  return value;
{% elif WRAPS %}
  let has_low_bits = real_is_finite(rounded) & (real_last_place(rounded) + FRACTION < 32);
  return select(value, decode(select(0u, code_of(rounded), has_low_bits)), real_is_finite(x));
{% else %}
  let is_positive = real_less(Real(), x);
  let is_negative = real_less(x, Real());
  var special = ~REAL_SIGN;
  if HAS_INFINITY && (SIGN_BIT != 0u || is_positive) { special = REAL_INFINITY | (x & REAL_SIGN); }
  // As in IEEE 754, a finite number that is rounded toward zero stops at the format's end.
  let goes_inward = ROUNDING == TOWARD_ZERO || ROUNDING == ODD ||
    (ROUNDING == UP && is_negative) || (ROUNDING == DOWN && is_positive);
  if goes_inward && real_is_finite(x) { special = value; }
  // A tiny positive number becomes the least value. Only zero and below have no value near them.
  if !HAS_ZERO && real_less(x, value) { special = select(~REAL_SIGN, value, is_positive); }
  if SIGN_BIT == 0u && !HAS_NAN && is_negative { special = value; }
  return select(value, special, is_out_of_range(rounded));
{% endif %}
}

// Returns the code that x rounds to. NaN takes the NaN code, or that of zero where there is none.
fn encode(given: Real, random: u32) -> u32 {
  let x = select(given, Real(), !HAS_NAN & real_is_nan(given));
{% if IS_TABLE %}
  var code = code_of_rank(rank_of(x, random));
  var value = x;
{% if not SATURATES %}
  value = limit(round_to_grid(x, random), x);
{% endif %}
{% else %}
  let value = limit(round_to_grid(x, random), x);
  var code = code_of(value);
{% endif %}
  if !SATURATES && HAS_INFINITY && !real_is_finite(value) {
    code = select(INFINITY_CODE, NEGATIVE_INFINITY_CODE, real_has_sign(value));
  }
  return select(code, NAN_CODE, HAS_NAN & real_is_nan(value));
}
