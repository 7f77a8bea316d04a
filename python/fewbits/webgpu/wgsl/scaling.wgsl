{#
This is the scaling procedure of every scheme, as cpp/quant/scaling.h defines it.
#}
// Without a zero point `highest` is the largest magnitude, and `lowest` is not used.
struct Range { lowest: Single, highest: Single }

{% if bias_levels %}
// A block decodes as q * scale + bias.
struct Affine { scale: Single, zero: Single, bias: Single }
{% else %}
// A block decodes as (q - zero) * scale.
struct Affine { scale: Single, zero: Single }
{% endif %}

// Dividing by this gives x * 0 for a scale of zero.
fn nonzero(scale: Single) -> Single {
  return select(scale, SINGLE_INFINITY, single_is_zero(scale));
}

fn with_global(scale: Single) -> Single {
{% if HAS_GLOBAL %}
  return single_at_most(single_multiply(global_scale[0], scale), SINGLE_LARGEST);
{% else %}
  return scale;
{% endif %}
}

fn over_global(size: Single) -> Single {
{% if HAS_GLOBAL %}
  return single_divide(size, nonzero(global_scale[0]));
{% else %}
  return size;
{% endif %}
}

fn single_from_e8m0(code: u32) -> Single {
  return select(max(code << 23u, 1u << 22u), SINGLE_NAN, code == 255u);
}

{% if HAS_E8M0_SCALES %}
fn scale_value(code: u32) -> Single { return single_from_e8m0(code); }

fn scale_code(scale: Single) -> u32 { return select(scale >> 23u, 255u, single_is_nan(scale)); }

// Returns size / 2^shift as a power of two. Adding `carry` to the mantissa is what rounds it.
fn round_to_e8m0(size: Single, shift: i32, carry: u32) -> Single {
  let parts = normalized(size);
  let exponent = parts.last_place + 22 + i32((parts.significand + carry) >> 23u) - shift;
  return scale_value(select(u32(clamp(exponent + 127, 0, 254)), 0u, single_is_zero(size)));
}

fn round_scale(wanted: Single, carry: u32) -> Single {
  return round_to_e8m0(single_at_most(wanted, LARGEST_SCALE), 0, carry);
}
{% else %}
fn scale_value(code: u32) -> Single {
{% if SCALES_SHARE_EXPONENTS %}
  return code << (32u - SCALE_BITS);
{% else %}
  let size_code = code & ~SCALE_SIGN_BIT;
  var size = single_from_code(size_code, SCALE_MANTISSA, SCALE_MIN_EXPONENT);
  if size > LARGEST_SCALE {
    size = select(SINGLE_NAN, SINGLE_INFINITY, size_code == SCALE_INFINITY_CODE);
  }
  return size | select(0u, SINGLE_SIGN, size_code != code);
{% endif %}
}

fn scale_code(scale: Single) -> u32 {
  let code = single_to_code(scale, SCALE_MANTISSA, SCALE_MIN_EXPONENT);
  return select(code, SCALE_NAN_CODE, single_is_nan(scale));
}

fn round_scale(wanted: Single, carry: u32) -> Single {
  let size = single_at_most(wanted, LARGEST_SCALE);
  let grid = max(single_exponent(size), SCALE_MIN_EXPONENT) - i32(SCALE_MANTISSA);
  return single_round(size, grid, SCALE_ROUNDING, false, 0u);
}
{% endif %}

fn derive_scale(range: Range) -> Single {
{% if RULE_READS_EXPONENT %}
  var scale = round_to_e8m0(over_global(range.highest), TARGET_EXPONENT, ELEMENT_CARRY);
{% else %}
{% if HAS_ZERO_POINT %}
  let low = single_at_most(range.lowest, 0u);
  let high = single_at_least(range.highest, 0u);
  let spread = single_subtract(high, low);
  let steps = divisor_of(STEPS);
  var wanted = single_divide_by(select(spread, high, spread == SINGLE_INFINITY), steps);
  if spread == SINGLE_INFINITY { wanted = single_subtract(wanted, single_divide_by(low, steps)); }
{% else %}
  let wanted = single_divide(range.highest, TARGET);
{% endif %}
  var scale = round_scale(single_at_least(over_global(wanted), LEAST_SCALE), SCALE_CARRY);
{% endif %}
{% if HAS_GLOBAL %}
  if single_is_nan(global_scale[0]) { scale = SINGLE_NAN; }
{% endif %}
  let is_finite = single_is_finite(range.lowest) & single_is_finite(range.highest);
  return select(SINGLE_NAN, scale, is_finite);
}

fn derive_zero(range: Range, scale: Single) -> Single {
  let low = single_divide(single_at_most(range.lowest, 0u), nonzero(with_global(scale)));
  let whole = single_round(single_subtract(LOWEST, low), 0, NEAREST_EVEN, false, 0u);
  let zero = single_unsigned_zero(single_clamp(whole, LOWEST, HIGHEST));
  return select(0u, zero, !single_is_nan(zero) & single_is_finite(range.lowest));
}

// Returns the number that the element format is to round, given the quotient t.
fn add_zero_point(t: Real, zero: Single, random: u32) -> Real {
{% if ADDS_ZERO_AFTER %}
  return real_add(real_unsigned_zero(round_to_grid(t, random)), single_to_real(zero));
{% elif HAS_ZERO_POINT %}
  return real_add(t, single_to_real(zero));
{% else %}
  return t;
{% endif %}
}

fn apply_scale(value: Real, affine: Affine) -> Single {
  var centred = real_to_single(value);
{% if HAS_ZERO_POINT %}
  centred = single_subtract(centred, affine.zero);
{% endif %}
{% if HAS_SHORT_VALUES %}
  let y = single_multiply_short(centred, affine.scale);
{% else %}
  let y = single_multiply(centred, affine.scale);
{% endif %}
  return {{ "single_add(y, affine.bias)" if bias_levels else "y" }};
}
