{#
This is IEEE 754 arithmetic on bit patterns, since WGSL's own may be inexact, flush subnormals
and assume that there is no NaN. This file is included twice, with "real" read as "single" and as
"double".
#}
fn real_size(x: Real) -> Real { return x & ~REAL_SIGN; }
fn real_has_sign(x: Real) -> bool { return !real_under(x, REAL_SIGN); }
fn real_is_zero(x: Real) -> bool { return real_same(real_size(x), Real()); }
fn real_is_finite(x: Real) -> bool { return real_under(real_size(x), REAL_INFINITY); }
fn real_is_nan(x: Real) -> bool { return real_under(REAL_INFINITY, real_size(x)); }
fn real_unsigned_zero(x: Real) -> Real { return select(x, Real(), real_is_zero(x)); }

// Returns floor(log2 |x|) for a normal number, and one less than the least of those for a smaller
// one.
fn real_exponent(x: Real) -> i32 {
  return i32(real_low(real_right(real_size(x), REAL_MANTISSA))) - REAL_BIAS;
}

// A finite |x| is its significand times two to its last place.
fn real_significand(x: Real) -> Real {
  let is_subnormal = real_under(real_size(x), REAL_HIDDEN);
  return (x & ~(REAL_SIGN | REAL_INFINITY)) | select(REAL_HIDDEN, Real(), is_subnormal);
}

fn real_last_place(x: Real) -> i32 {
  return max(real_exponent(x), 1 - REAL_BIAS) - i32(REAL_MANTISSA);
}

fn real_power_of_two(exponent: i32) -> Real {
  return real_left(real_word(u32(exponent + REAL_BIAS)), REAL_MANTISSA);
}

// Keys sort as the numbers do, with -0 below +0 and NaNs at the two ends. ~key is that of -x.
fn real_key(x: Real) -> Real { return select(x | REAL_SIGN, ~x, real_has_sign(x)); }
fn real_from_key(key: Real) -> Real { return select(~key, real_size(key), real_has_sign(key)); }

fn real_less(a: Real, b: Real) -> bool {
  let is_ordered = !(real_is_nan(a) | real_is_nan(b) | real_is_zero(a | b));
  return is_ordered & real_under(real_key(a), real_key(b));
}

fn real_reaches(a: Real, b: Real) -> bool {
  return !(real_is_nan(a) | real_is_nan(b) | real_less(a, b));
}

// In these three a NaN in x stays.
fn real_at_least(x: Real, end: Real) -> Real { return select(x, end, real_less(x, end)); }
fn real_at_most(x: Real, end: Real) -> Real { return select(x, end, real_less(end, x)); }
fn real_clamp(x: Real, lowest: Real, highest: Real) -> Real {
  return real_at_most(real_at_least(x, lowest), highest);
}

// Shifts right, and sets the lowest bit if any bit is lost.
fn real_sticky_right(bits: Real, places: u32) -> Real {
  let count = min(places, REAL_WIDTH - 1u);
  let kept = real_right(bits, count);
  return kept | real_word(u32(!real_same(real_left(kept, count), bits)));
}

// Returns significand * 2^exponent, rounded to nearest with ties to even.
fn real_assemble(sign_bit: Real, significand: Real, exponent: i32) -> Real {
  const SPARE = REAL_WIDTH - 1u - REAL_MANTISSA;
  let zeros = real_leading_zeros(significand | real_word(1u));
  let field = exponent + i32(REAL_WIDTH - 1u - zeros) + REAL_BIAS;
  let top = real_sticky_right(real_left(significand, zeros), u32(max(1 - field, 0)));
  let kept = real_right(top, SPARE);
  let rest = (real_low(top) & ((1u << SPARE) - 1u)) + (real_low(kept) & 1u);
  let binade = real_left(real_word(u32(max(field - 1, 0))), REAL_MANTISSA);
  var size = real_plus(real_plus(binade, kept), real_word(u32(rest > (1u << (SPARE - 1u)))));
  size = select(size, REAL_INFINITY, field > 2 * REAL_BIAS);
  return sign_bit | select(size, Real(), real_same(significand, Real()));
}

fn real_add(a: Real, b: Real) -> Real {
  const GUARD = REAL_WIDTH - 2u - REAL_MANTISSA;
  let swaps = real_under(real_size(a), real_size(b));
  let large = select(a, b, swaps);
  let small = select(b, a, swaps);
  let opposed = real_has_sign(a ^ b);
  let gap = u32(real_last_place(large) - real_last_place(small));
  let major = real_left(real_significand(large), GUARD);
  let minor = real_sticky_right(real_left(real_significand(small), GUARD), gap);
  let total = select(real_plus(major, minor), real_minus(major, minor), opposed);
  let sign_bit = select(large, a & b, real_same(total, Real())) & REAL_SIGN;
  let sum = real_assemble(sign_bit, total, real_last_place(large) - i32(GUARD));
  let special = select(large, ~REAL_SIGN, opposed & !real_is_finite(small));
  return select(special, sum, real_is_finite(large));
}

fn real_subtract(a: Real, b: Real) -> Real { return real_add(a, b ^ REAL_SIGN); }

// Returns a / b, given what it is when both are finite and neither is zero.
fn real_settle_quotient(a: Real, b: Real, ordinary: Real) -> Real {
  let is_huge = !real_is_finite(a) | real_is_zero(b);
  let is_tiny = !real_is_finite(b) | real_is_zero(a);
  let size = select(select(ordinary, Real(), is_tiny), REAL_INFINITY, is_huge);
  let is_nan = real_is_nan(a) | real_is_nan(b) | (is_huge & is_tiny);
  return select(size | ((a ^ b) & REAL_SIGN), ~REAL_SIGN, is_nan);
}

// Returns whether the fraction digits / 2^places, which is under 1, rounds its number away from
// zero.
fn real_carries(digits: Real, places: u32, random: u32) -> bool {
  let beyond = min(max(places, 33u) - 33u, REAL_WIDTH - 1u);
  let shortened = real_right(digits, beyond);
  let is_long = places > 32u;
  let first = real_low(real_right(shortened, u32(is_long))) << ((32u - min(places, 32u)) & 31u);
  return carries(first, real_low(shortened) & u32(is_long), random);
}

// Rounds x to a multiple of 2^grid. `even_is_odd` sends ties to the odd multiple, which can have
// the even code in a format with no mantissa. `random` is 32 bits. The sign of zero is kept.
fn real_round(x: Real, grid: i32, mode: u32, even_is_odd: bool, random: u32) -> Real {
  let dropped = u32(max(grid - real_last_place(x), 0));
  let count = min(dropped, REAL_WIDTH - 2u);
  let unit = real_left(real_word(1u), count);
  let significand = real_significand(x);
  let rest = significand & real_minus(unit, real_word(1u));
  let twice = real_left(rest, 1u);
  let is_odd = !real_same(significand & unit, Real()) != even_is_odd;

  var goes_out = false;
  if mode == NEAREST_EVEN {
    goes_out = real_under(unit, twice | real_word(u32(is_odd)));
  } else if mode == NEAREST_AWAY || mode == NEAREST_UP {
    let takes_tie = mode == NEAREST_AWAY || !real_has_sign(x);
    goes_out = real_under(unit, twice | real_word(u32(takes_tie)));
  } else if mode == UP || mode == DOWN {
    goes_out = !real_same(rest, Real()) & (real_has_sign(x) == (mode == DOWN));
  } else if mode == ODD {
    goes_out = !real_same(rest, Real()) & !is_odd;
  } else if mode == STOCHASTIC {
    goes_out = real_carries(rest, dropped, random);
  }

  // Adding to the pattern carries into the exponent as it should, unless x is under one step.
  let is_small = dropped > REAL_MANTISSA;
  let inner = select(real_minus(x, rest), x & REAL_SIGN, is_small);
  let stride = select(unit, real_power_of_two(grid), is_small);
  return select(x, real_plus(inner, select(Real(), stride, goes_out)), real_is_finite(x));
}

// Returns |x| / 2^grid, which must be an integer below 2^32.
fn real_steps(x: Real, grid: i32) -> u32 {
  let places = real_last_place(x) - grid;
  let shortened = real_right(real_significand(x), min(u32(max(-places, 0)), REAL_WIDTH - 1u));
  return real_low(shortened) << min(u32(max(places, 0)), 31u);
}

// These two convert between |x| and its code in a float format that holds it exactly.
fn real_to_code(x: Real, mantissa: u32, min_exponent: i32) -> u32 {
  let exponent = max(real_exponent(x), min_exponent);
  return (u32(exponent - min_exponent) << mantissa) + real_steps(x, exponent - i32(mantissa));
}

fn real_from_code(code: u32, mantissa: u32, min_exponent: i32) -> Real {
  let binades = max(code >> mantissa, 1u) - 1u;
  let steps = real_word(code - (binades << mantissa));
  return real_assemble(Real(), steps, min_exponent + i32(binades) - i32(mantissa));
}

// A format that has no infinity, or no NaN, gives all ones for that code.
fn real_from_minifloat(
  code: u32,
  sign_bit: u32,
  mantissa: u32,
  min_exponent: i32,
  has_zero: bool,
  has_subnormals: bool,
  infinity_code: u32,
  nan_code: u32,
) -> Real {
  let size_code = code & ~sign_bit;
  var size = real_from_code(size_code + u32(!has_zero), mantissa, min_exponent);
  if !has_subnormals && real_exponent(size) < min_exponent { size = Real(); }
  if ~infinity_code != 0u && size_code >= infinity_code {
    size = select(~REAL_SIGN, REAL_INFINITY, size_code == infinity_code);
  }
  if ~nan_code != 0u && (code == nan_code || size_code == nan_code) { size = ~REAL_SIGN; }
  return size | select(Real(), REAL_SIGN, size_code != code);
}

// These two convert to and from two's complement, in steps of 2^grid.
fn real_to_integer(x: Real, grid: i32) -> u32 {
  return select(real_steps(x, grid), 0u - real_steps(x, grid), real_has_sign(x));
}

fn real_from_integer(code: u32, sign_bit: u32, grid: i32) -> Real {
  let is_negative = (code & sign_bit) != 0u;
  let steps = select(code, 2u * sign_bit - code, is_negative);
  return real_assemble(select(Real(), REAL_SIGN, is_negative), real_word(steps), grid);
}
