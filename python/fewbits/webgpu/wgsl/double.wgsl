// A Double is a float64, kept as the low and the high word of its bit pattern.
alias Double = vec2u;
const DOUBLE_WIDTH = 64u;
const DOUBLE_MANTISSA = 52u;
const DOUBLE_BIAS = 1023;
const DOUBLE_SIGN = Double(0u, 0x80000000u);
const DOUBLE_INFINITY = Double(0u, 0x7ff00000u);
const DOUBLE_HIDDEN = Double(0u, 0x00100000u);

// These functions treat the pattern as an unsigned integer.
fn double_word(n: u32) -> Double { return Double(n, 0u); }
fn double_low(a: Double) -> u32 { return a.x; }
fn double_same(a: Double, b: Double) -> bool { return all(a == b); }
fn double_under(a: Double, b: Double) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn double_plus(a: Double, b: Double) -> Double { return a + b + Double(0u, u32(a.x + b.x < a.x)); }
fn double_minus(a: Double, b: Double) -> Double { return a - b - Double(0u, u32(a.x < b.x)); }

fn double_left(a: Double, count: u32) -> Double {
  let n = count & 31u;
  let near = Double(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
  return select(near, Double(0u, near.x), count >= 32u);
}

fn double_right(a: Double, count: u32) -> Double {
  let n = count & 31u;
  let near = Double((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
  return select(near, Double(near.y, 0u), count >= 32u);
}

fn double_leading_zeros(a: Double) -> u32 {
  return countLeadingZeros(a.y) + select(0u, countLeadingZeros(a.x), a.y == 0u);
}

fn double_to_double(x: Double) -> Double { return x; }

fn single_to_double(x: Single) -> Double {
  let size = double_assemble(Double(), double_word(single_significand(x)), single_last_place(x));
  let special = DOUBLE_INFINITY | Double(0u, u32(single_is_nan(x)) << 19u);
  return select(special, size, single_is_finite(x)) | Double(0u, x & SINGLE_SIGN);
}

fn double_to_single(x: Double) -> Single {
  let significand = double_sticky_right(double_significand(x), 21u).x;
  let size = single_assemble(0u, significand, double_last_place(x) + 21);
  return select(size, SINGLE_NAN, double_is_nan(x)) | (x.y & SINGLE_SIGN);
}

fn double_halve(x: Double) -> Double { return double_divide(x, double_power_of_two(1)); }

// Divides by long division, one bit at a time.
fn double_divide(a: Double, b: Double) -> Double {
  let a_places = double_leading_zeros(double_significand(a) | double_word(1u)) - 11u;
  let b_places = double_leading_zeros(double_significand(b) | double_word(1u)) - 11u;
  let divisor = double_left(double_significand(b), b_places);
  var remainder = double_left(double_significand(a), a_places);
  var quotient = Double();
  for (var place = 0u; place < 56u; place++) {
    let fits = !double_under(remainder, divisor);
    remainder = double_left(select(remainder, double_minus(remainder, divisor), fits), 1u);
    quotient = double_left(quotient | double_word(u32(fits)), 1u);
  }
  quotient |= double_word(u32(!double_same(remainder, Double())));
  let exponent = double_last_place(a) - i32(a_places) - double_last_place(b) + i32(b_places) - 56;
  return double_settle_quotient(a, b, double_assemble(Double(), quotient, exponent));
}
