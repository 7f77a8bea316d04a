// The passes over elements, once each block has its scale. An invocation takes one span.

// Philox4x32-10, with the seed as its key.
fn philox(counter: vec2u) -> vec4u {
  var words = vec4u(counter, 0u, 0u);
  var key = params.seed;
  for (var turn = 0u; turn < 10u; turn++) {
    let first = wide_product(words.x, 0xd2511f53u);
    let second = wide_product(words.z, 0xcd9e8d57u);
    words = vec4u(second.y ^ words.y ^ key.x, second.x, first.y ^ words.w ^ key.y, first.x);
    key += vec2u(0x9e3779b9u, 0xbb67ae85u);
  }
  return words;
}

// 16 bits for each lane. One counter serves 8 elements, so a span may need two.
struct Draws { first: vec4u, second: vec4u, skipped: u32 }

fn draw(index: u32) -> Draws {
  var draws: Draws;
#if IS_STOCHASTIC
  let position = double_plus(params.offset, double_word(index));
  let counter = double_right(position, 3u);
  draws.skipped = position.x & 7u;
  draws.first = philox(counter);
  if draws.skipped + SPAN > 8u { draws.second = philox(double_plus(counter, double_word(1u))); }
#endif
  return draws;
}

fn random_bits(draws: Draws, lane: u32) -> u32 {
  let place = draws.skipped + lane;
  let words = select(draws.first, draws.second, place >= 8u);
  let pair = select(words.xy, words.zw, (place & 4u) != 0u);
  return (select(pair.x, pair.y, (place & 2u) != 0u) >> (16u * (place & 1u))) & 0xffffu;
}

fn value_of(stored: Stored) -> Real {
#if INPUT_IS_FLOAT64
  return stored;
#else
  return single_to_real(widen(stored));
#endif
}

fn quotient_of(stored: Stored, divisor: Divisor) -> Real {
#if !IS_SCALED
  return value_of(stored);
#else
#if INPUT_IS_FLOAT64
  return double_divide(stored, single_to_double(divisor.value));
#else
  return single_to_real(single_divide_by(widen(stored), divisor));
#endif
#endif
}

// An infinite input stays so, where the format has that infinity. This is judged before scaling,
// since a finite input may have an infinite quotient.
#if KEEPS_INFINITY
fn is_kept(stored: Stored) -> bool {
  let x = value_of(stored);
  return real_same(select(real_size(x), x, SIGN_BIT == 0u), REAL_INFINITY);
}
#endif

fn result_of(value: Real, affine: Affine) -> Stored {
#if IS_SCALED
  return narrow(apply_scale(value, affine));
#else
#if OUTPUT_IS_FLOAT64
  return real_to_double(value);
#else
  return narrow(real_to_single(value));
#endif
#endif
}

// Each of the next two guesses what it can, and takes the long way for the lanes left in doubt.
@compute @workgroup_size(THREADS)
fn fake_quantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  var x = load_span(index);
  let affine = stored_affine(block_of(index));
  var results: array<Stored, SPAN>;
  var sure = 0u;
#if HAS_SHORTCUT
  let guesser = guesser_of(affine);
#lanes
  let guess = guess_of(widen(element_of(&x, lane)), guesser);
  results[lane] = narrow(guessed_value(guess, affine));
  sure |= u32(guess.is_sure) << lane;
#end
#endif
  if countOneBits(sure) < SPAN {
    let divisor = divisor_of(nonzero(affine.scale));
    let draws = draw(index);
#lanes
    if (sure & (1u << lane)) == 0u {
      let random = random_bits(draws, lane);
      let t = add_zero_point(quotient_of(element_of(&x, lane), divisor), affine.zero, random);
      let rounded = round_to_grid(t, random);
      var value = limit(rounded, t);
#if KEEPS_INFINITY
      value = select(value, value_of(element_of(&x, lane)), is_kept(element_of(&x, lane)));
#endif
      results[lane] = result_of(value, affine);
#if MARKS_CLAMPED
      write_clamped(8u * (index + lane), 8u, u32(is_out_of_range(rounded)));
#endif
    }
#end
  }
  store_span(index, &results);
}

@compute @workgroup_size(THREADS)
fn quantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  var x = load_span(index);
  let affine = stored_affine(block_of(index));
  var results: array<u32, SPAN>;
  var sure = 0u;
#if HAS_SHORTCUT
  let guesser = guesser_of(affine);
#lanes
  let guess = guess_of(widen(element_of(&x, lane)), guesser);
  results[lane] = guessed_code(guess);
  sure |= u32(guess.is_sure) << lane;
#end
#endif
  if countOneBits(sure) < SPAN {
    let divisor = divisor_of(nonzero(affine.scale));
    let draws = draw(index);
#lanes
    if (sure & (1u << lane)) == 0u {
      let random = random_bits(draws, lane);
      var t = quotient_of(element_of(&x, lane), divisor);
      if HAS_ZERO_POINT && real_is_nan(t) { t = Real(); }
      var code = encode(add_zero_point(t, affine.zero, random), random);
#if KEEPS_INFINITY
      let is_negative = real_has_sign(value_of(element_of(&x, lane)));
      let kept = select(INFINITY_CODE, NEGATIVE_INFINITY_CODE, is_negative);
      code = select(code, kept, is_kept(element_of(&x, lane)));
#endif
      results[lane] = select(code, 0u, single_is_nan(affine.scale));
    }
#end
  }
  store_codes(index, &results);
}

@compute @workgroup_size(THREADS)
fn dequantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  let affine = stored_affine(block_of(index));
  let position = code_position(index);
  var results: array<Stored, SPAN>;
#lanes
  results[lane] = result_of(decode(read_codes(position + lane * BITS, BITS)), affine);
#end
  store_span(index, &results);
}
