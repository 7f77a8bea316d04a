{#
This fast path is the only use of the adapter's floats in quantization. It guesses the small
integer that x / scale + z rounds to, with ties to even. The guess is taken only where it must be
right.

WGSL allows a reciprocal 2.5 ULP of error, and a product or a sum 1. With the exact procedure's
own two roundings, the guess is within 6 * 2^-23 * (|x / scale| + |z|) of the number to be
rounded. So both round alike if the guess is further than DOUBT times that from a tie. Nothing
overflows, no NaN comes in, and a subnormal x is too small to matter, whether it is flushed or
not.
#}
const DOUBT = 0x1p-20f;

// It guesses for sizes below `end`, which is zero for a scale outside 2^-100 to 2^100.
struct Guesser { reciprocal: f32, zero: f32, end: Single }

fn guesser_of(affine: Affine) -> Guesser {
  let is_moderate = affine.scale - (27u << 23u) < (200u << 23u);
  let scale = bitcast<f32>(select(SINGLE_ONE, affine.scale, is_moderate));
  let end = select(0u, affine.scale + (19u << 23u), is_moderate);
  return Guesser(1.0f / scale, bitcast<f32>(affine.zero), end);
}

struct Guess { whole: f32, is_sure: bool }

fn guess_of(x: Single, guesser: Guesser) -> Guess {
  let is_in_reach = single_size(x) < guesser.end;
  let quotient = bitcast<f32>(select(0u, x, is_in_reach)) * guesser.reciprocal;
  let moved = select(quotient, quotient + guesser.zero, HAS_ZERO_POINT);
  let inside = clamp(moved, f32(LOWEST_WHOLE), f32(HIGHEST_WHOLE));
  let whole = round(inside);
  let doubt = (abs(quotient) + abs(guesser.zero)) * DOUBT;
  return Guess(whole, is_in_reach & (abs(inside - whole) + doubt < 0.5f));
}

fn guessed_code(guess: Guess) -> u32 { return bitcast<u32>(i32(guess.whole)) & CODE_MASK; }

// The difference of two small integers is exact, but the product must be rounded by hand.
fn guessed_value(guess: Guess, affine: Affine) -> Single {
  let centred = select(guess.whole, guess.whole - bitcast<f32>(affine.zero), HAS_ZERO_POINT);
  let bits = bitcast<u32>(centred);
  return select(short_product(bits, affine.scale) | (bits & SINGLE_SIGN), 0u, single_is_zero(bits));
}
