// A Single is a float32, kept as its bit pattern.
alias Single = u32;
const SINGLE_WIDTH = 32u;
const SINGLE_MANTISSA = 23u;
const SINGLE_BIAS = 127;
const SINGLE_SIGN = 0x80000000u;
const SINGLE_INFINITY = 0x7f800000u;
const SINGLE_HIDDEN = 0x00800000u;
const SINGLE_ONE = 0x3f800000u;
const SINGLE_LARGEST = 0x7f7fffffu;
const SINGLE_NAN = 0x7fffffffu;

// These functions treat the pattern as an unsigned integer.
fn single_word(n: u32) -> Single { return n; }
fn single_low(a: Single) -> u32 { return a; }
fn single_same(a: Single, b: Single) -> bool { return a == b; }
fn single_under(a: Single, b: Single) -> bool { return a < b; }
fn single_plus(a: Single, b: Single) -> Single { return a + b; }
fn single_minus(a: Single, b: Single) -> Single { return a - b; }
fn single_left(a: Single, count: u32) -> Single { return a << count; }
fn single_right(a: Single, count: u32) -> Single { return a >> count; }
fn single_leading_zeros(a: Single) -> u32 { return countLeadingZeros(a); }
fn single_to_single(x: Single) -> Single { return x; }

// Returns the low and the high word of a * b.
fn wide_product(a: u32, b: u32) -> vec2u {
  let lower = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let upper = (a & 0xffffu) * (b >> 16u) + (lower & 0xffffu);
  return vec2u(a * b, (a >> 16u) * (b >> 16u) + (lower >> 16u) + (upper >> 16u));
}

// This is a magnitude as a significand of exactly 24 bits times 2^last_place, even if it is
// subnormal.
struct Normalized { significand: u32, last_place: i32 }

fn normalized(x: Single) -> Normalized {
  let places = countLeadingZeros(single_significand(x) | 1u) - 8u;
  return Normalized(single_significand(x) << places, single_last_place(x) - i32(places));
}

fn single_multiply(a: Single, b: Single) -> Single {
  let first = normalized(a);
  let second = normalized(b);
  let product = wide_product(first.significand << 8u, second.significand << 8u);
  let exponent = first.last_place + second.last_place + 16;
  let size = single_assemble(0u, product.y | u32(product.x != 0u), exponent);
  let is_huge = !(single_is_finite(a) & single_is_finite(b));
  let has_zero = single_is_zero(a) | single_is_zero(b);
  let is_nan = single_is_nan(a) | single_is_nan(b) | (is_huge & has_zero);
  let signed_size = select(size, SINGLE_INFINITY, is_huge) | ((a ^ b) & SINGLE_SIGN);
  return select(signed_size, SINGLE_NAN, is_nan);
}

fn single_halve(x: Single) -> Single { return single_multiply(x, SINGLE_ONE - SINGLE_HIDDEN); }

// For magnitudes in this range, an operation meets only normal numbers and can take a fast path.
struct FastRange { least: u32, count: u32 }

fn fast_range(other: Single, least: u32, end: u32) -> FastRange {
  let is_normal = single_size(other) - SINGLE_HIDDEN < SINGLE_INFINITY - SINGLE_HIDDEN;
  return FastRange(least, select(0u, min(end, SINGLE_INFINITY) - least, is_normal));
}

// Zero is too common to leave to the slow path.
fn is_in_range(size: u32, fast: FastRange) -> bool {
  return select(size - fast.least, 0u, size == 0u) < fast.count;
}

// Returns |a * b|. All three must be normal, and a has at most 8 significant bits, so one word
// holds the product.
fn short_product(a: Single, b: Single) -> Single {
  let product = (((a >> 16u) & 0x7fu) | 0x80u) * ((b & 0x7fffffu) | SINGLE_HIDDEN);
  let carry = product >> 31u;
  let dropped = 7u + carry;
  let kept = (product + 0x3fu + (carry << 6u) + ((product >> dropped) & 1u)) >> dropped;
  let binades = (a & SINGLE_INFINITY) + ((b & SINGLE_INFINITY) - SINGLE_ONE - SINGLE_HIDDEN);
  return binades + (carry << 23u) + kept;
}

// Returns a * b, for any a of at most 8 significant bits.
fn single_multiply_short(a: Single, b: Single) -> Single {
  let binade = b & SINGLE_INFINITY;
  let least = SINGLE_ONE + SINGLE_HIDDEN - min(binade, SINGLE_ONE);
  let end = SINGLE_INFINITY - SINGLE_HIDDEN + SINGLE_ONE - binade;
  if !is_in_range(single_size(a), fast_range(b, least, end)) { return single_multiply(a, b); }
  return select(short_product(a, b), 0u, single_is_zero(a)) | ((a ^ b) & SINGLE_SIGN);
}

// This holds what is computed once in order to divide many numbers by the same one.
struct Divisor { value: Single, parts: Normalized, reciprocal: u32, fast: FastRange }

fn divisor_of(b: Single) -> Divisor {
  let parts = normalized(b);
  // The reciprocal is 2^55 / significand, too low by less than 2^-27 of it. It comes from 15 bits
  // and one Newton step.
  let rough = 0xffffffffu / ((parts.significand >> 8u) + 1u);
  let error = 0u - rough * parts.significand;
  let reciprocal = (rough << 15u) + ((rough * (error >> 11u)) >> 14u);
  let least = max(single_size(b), SINGLE_ONE) - SINGLE_ONE + SINGLE_HIDDEN;
  let end = single_size(b) + (SINGLE_INFINITY - SINGLE_ONE);
  return Divisor(b, parts, reciprocal, fast_range(b, least, end));
}

// Returns 2^30 * dividend / significand, too low by less than 64. The ratio must be from 1 to 2.
fn estimate_quotient(dividend: u32, reciprocal: u32) -> u32 {
  let high = dividend >> 9u;
  let upper = reciprocal >> 16u;
  let cross_terms = ((high * (reciprocal & 0xffffu)) >> 7u) + (dividend & 511u) * upper;
  return high * upper + (cross_terms >> 9u);
}

fn single_divide_by(a: Single, b: Divisor) -> Single {
  let divisor = b.parts.significand;
  if is_in_range(single_size(a), b.fast) {
    let significand = (a & 0x7fffffu) | SINGLE_HIDDEN;
    let dividend = select(significand, significand << 1u, significand < divisor);
    let lower = estimate_quotient(dividend, b.reciprocal) >> 7u;
    // The remainder at the midpoint is small, so its low word is all of it. It is never zero.
    let is_above = ((2u * lower + 1u) * divisor - (dividend << 24u)) >> 31u;
    let binade = (single_size(a) + (SINGLE_ONE - single_size(b.value))) & SINGLE_INFINITY;
    let size = binade - SINGLE_HIDDEN + lower + is_above;
    return select(size, 0u, single_is_zero(a)) | ((a ^ b.value) & SINGLE_SIGN);
  }
  let parts = normalized(a);
  let lift = u32(parts.significand < divisor);
  let dividend = parts.significand << lift;
  let lower = estimate_quotient(dividend, b.reciprocal) >> 6u;
  let remainder = (dividend << 24u) - lower * divisor;
  let is_inexact = (remainder != 0u) & (remainder != divisor);
  let quotient = 2u * (lower + u32(remainder >= divisor)) + u32(is_inexact);
  let exponent = parts.last_place - b.parts.last_place - i32(lift) - 25;
  return single_settle_quotient(a, b.value, single_assemble(0u, quotient, exponent));
}

fn single_divide(a: Single, b: Single) -> Single { return single_divide_by(a, divisor_of(b)); }
