{#
These passes convert the elements, once each block has its scale. An invocation takes one span.
#}
fn value_of(stored: Stored) -> Real {
{% if INPUT_IS_FLOAT64 %}
  return stored;
{% else %}
  return single_to_real(widen(stored));
{% endif %}
}

fn quotient_of(stored: Stored, divisor: Divisor) -> Real {
{% if not IS_SCALED %}
  return value_of(stored);
{% elif INPUT_IS_FLOAT64 %}
  return double_divide(stored, single_to_double(divisor.value));
{% else %}
  return single_to_real(single_divide_by(widen(stored), divisor));
{% endif %}
}

// An infinite input stays so, where the format has that infinity. This is judged before scaling,
// since a finite input may have an infinite quotient.
{% if KEEPS_INFINITY %}
fn is_kept(stored: Stored) -> bool {
  let x = value_of(stored);
  return real_same(select(real_size(x), x, SIGN_BIT == 0u), REAL_INFINITY);
}
{% endif %}

fn result_of(value: Real, affine: Affine) -> Stored {
{% if IS_SCALED %}
  // Unless a factor is infinite or NaN, the result stops at its type's largest finite value.
  let y = apply_scale(value, affine);
  let stops = single_is_finite(real_to_single(value)) & single_is_finite(affine.scale)
    {{- " & single_is_finite(affine.bias)" if bias_levels }};
  return narrow(select(y, min(single_size(y), LARGEST_OUTPUT) | (y & SINGLE_SIGN), stops));
{% elif OUTPUT_IS_FLOAT64 %}
  return real_to_double(value);
{% else %}
  return narrow(real_to_single(value));
{% endif %}
}

// This pass and the next use the fast path where it is certain, and exact arithmetic for the other
// lanes.
@compute @workgroup_size(THREADS)
fn fake_quantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  var x = load_span(index);
  let affine = stored_affine(index);
  var results: array<Stored, SPAN>;
  var sure = 0u;
{% if HAS_SHORTCUT %}
  let guesser = guesser_of(affine);
{% call lanes() %}
  let guess = guess_of(widen(element_of(&x, lane)), guesser);
  results[lane] = narrow(guessed_value(guess, affine));
  sure |= u32(guess.is_sure) << lane;
{% endcall %}
{% endif %}
{% if IS_STOCHASTIC %}
  var randoms: array<u32, SPAN>;
  for (var draw = 0u; draw < 1u + u32(is_in_doubt); draw++) {
    let halves = draw_halves(index, draw);
{% else %}
  if countOneBits(sure) < SPAN {
{% endif %}
    let divisor = divisor_of(nonzero(affine.scale));
{% call lanes() %}
    if (sure & (1u << lane)) == 0u {
{% if IS_STOCHASTIC %}
      randoms[lane] |= half_of(halves, lane) << (16u - 16u * draw);
      let random = randoms[lane];
{% else %}
      let random = 0u;
{% endif %}
      let t = add_zero_point(quotient_of(element_of(&x, lane), divisor), affine.zero, random);
      let rounded = round_to_grid(t, random);
      var value = limit(rounded, t);
{% if KEEPS_INFINITY %}
      value = select(value, value_of(element_of(&x, lane)), is_kept(element_of(&x, lane)));
{% endif %}
      results[lane] = result_of(value, affine);
{% if MARKS_CLAMPED %}
      write_clamped(position_of(index + lane, 8u), 8u, u32(is_out_of_range(rounded)));
{% endif %}
    }
{% endcall %}
  }
  store_span(index, &results);
}

@compute @workgroup_size(THREADS)
fn quantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  var x = load_span(index);
  let affine = stored_affine(index);
  var results: array<u32, SPAN>;
  var sure = 0u;
{% if HAS_SHORTCUT %}
  let guesser = guesser_of(affine);
{% call lanes() %}
  let guess = guess_of(widen(element_of(&x, lane)), guesser);
  results[lane] = guessed_code(guess);
  sure |= u32(guess.is_sure) << lane;
{% endcall %}
{% endif %}
{% if IS_STOCHASTIC %}
  var randoms: array<u32, SPAN>;
  for (var draw = 0u; draw < 1u + u32(is_in_doubt); draw++) {
    let halves = draw_halves(index, draw);
{% else %}
  if countOneBits(sure) < SPAN {
{% endif %}
    let divisor = divisor_of(nonzero(affine.scale));
{% call lanes() %}
    if (sure & (1u << lane)) == 0u {
{% if IS_STOCHASTIC %}
      randoms[lane] |= half_of(halves, lane) << (16u - 16u * draw);
      let random = randoms[lane];
{% else %}
      let random = 0u;
{% endif %}
      var t = quotient_of(element_of(&x, lane), divisor);
      if HAS_ZERO_POINT && real_is_nan(t) { t = Real(); }
      var code = encode(add_zero_point(t, affine.zero, random), random);
{% if KEEPS_INFINITY %}
      let is_negative = real_has_sign(value_of(element_of(&x, lane)));
      let kept = select(INFINITY_CODE, NEGATIVE_INFINITY_CODE, is_negative);
      code = select(code, kept, is_kept(element_of(&x, lane)));
{% endif %}
      results[lane] = select(code, 0u, single_is_nan(affine.scale));
    }
{% endcall %}
  }
  store_codes(index, &results);
}

@compute @workgroup_size(THREADS)
fn dequantize(at: Invocation) {
  if place_of(at) >= params.count / SPAN { return; }
  let index = params.first + place_of(at) * SPAN;
  let affine = stored_affine(index);
  let position = code_position(index);
  var results: array<Stored, SPAN>;
{% call lanes() %}
  results[lane] = result_of(decode(read_codes(advanced(position, lane * BITS), BITS)), affine);
{% endcall %}
  store_span(index, &results);
}
