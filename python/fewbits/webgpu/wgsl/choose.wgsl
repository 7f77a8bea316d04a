{#
These passes give each block its scale and zero point, and run the search of the mse rule, as
cpp/quant/operands.h and search.h define them.
#}
fn measured_range(block: u32) -> Range {
{% if MEASURES %}
  return range_of(block);
{% else %}
  return Range();
{% endif %}
}

fn first_choice(block: u32) -> Affine {
  let range = measured_range(block);
{% if IS_GIVEN_SCALE %}
  let given = given_scales[(block - params.given_scales_origin) * params.scale_stride];
  let rounded = round_scale(single_size(given), SCALE_CARRY);
  let scale = select(SINGLE_NAN, rounded, single_reaches(given, 0u));
{% else %}
  let scale = derive_scale(range);
{% endif %}
{% if IS_GIVEN_ZERO %}
  let zero = given_zeros[(block - params.given_zeros_origin) * params.zero_stride];
  if !single_is_finite(zero) { return Affine(SINGLE_NAN, 0u); }
  return Affine(scale, zero);
{% elif HAS_ZERO_POINT %}
  return Affine(scale, derive_zero(range, scale));
{% else %}
  return Affine(scale, 0u);
{% endif %}
}

fn candidate_of(block: u32, start: Affine, candidate: u32) -> Affine {
  // The candidates are 16 sixteenths of the scale, then 15 down to 8, then 17, then 18 up to 28 in
  // twos.
  let sixteenths = select(max(2u * candidate - 2u, 17u), 16u - candidate, candidate <= 8u);
  let wanted = single_multiply(start.scale, single_assemble(0u, sixteenths, -4));
  var stored = Affine(round_scale(single_at_least(wanted, LEAST_SCALE), 0x7fffffu), start.zero);
{% if HAS_ZERO_POINT and not IS_GIVEN_ZERO %}
  stored.zero = derive_zero(range_of(block), stored.scale);
{% endif %}
  return stored;
}

// `sums` has an entry for each block, run and candidate. Returns the index of a run's first one.
fn sum_place(run: u32, origin: u32) -> u32 { return CANDIDATES * run - origin; }

// An invocation takes one candidate on one run, and adds the elements in the input's window.
@compute @workgroup_size(THREADS)
fn search(at: Invocation) {
  if place_of(at) / CANDIDATES >= params.count { return; }
  let run = params.first + place_of(at) / CANDIDATES;
  let candidate = place_of(at) % CANDIDATES;
  let block = run / params.runs;
  let start = first_choice(block);
  let stored = candidate_of(block, start, candidate);
  let affine = Affine(with_global(stored.scale), stored.zero);
  let divisor = divisor_of(nonzero(affine.scale));
  // A power of two near the size of the block keeps the squares within float32.
  let size = single_multiply(with_global(start.scale), TARGET) & SINGLE_INFINITY;
  let unit = SINGLE_INFINITY - clamp(size, SINGLE_HIDDEN, SINGLE_INFINITY - SINGLE_HIDDEN);

  let band = block / params.grid.z;
  let on_grid = vec3u(band / params.grid.y, band % params.grid.y, block % params.grid.z);
  let corner = on_grid * params.block;
  let box = min(params.block, params.sizes - corner);
  let first = run % params.runs * RUN;
  let place = sum_place(run, params.sums_origin) + candidate;
  var sum = sums_out[place];
  for (var member = first; member < min(first + RUN, box.x * box.y * box.z); member++) {
    let cell = corner + vec3u(member / box.z / box.y, member / box.z % box.y, member % box.z);
    let index = (cell.x * params.sizes.y + cell.y) * params.sizes.z + cell.z;
    if index - params.first_element >= params.elements { continue; }
    var span = load_span(index);
    let x = widen(element_of(&span, 0u));
    let t = add_zero_point(single_to_real(single_divide_by(x, divisor)), affine.zero, 0u);
    let y = apply_scale(limit(round_to_grid(t, 0u), t), affine);
    let difference = single_multiply(single_subtract(y, x), unit);
    sum = single_add(sum, single_multiply(difference, difference));
  }
  sums_out[place] = sum;
}

// Reduces each block's params.terms sums to params.runs sums.
@compute @workgroup_size(THREADS)
fn fold(at: Invocation) {
  if place_of(at) / CANDIDATES >= params.count { return; }
  let run = params.first + place_of(at) / CANDIDATES;
  let candidate = place_of(at) % CANDIDATES;
  let first = run % params.runs * RUN;
  var sum = 0u;
  for (var term = first; term < min(first + RUN, params.terms); term++) {
    let place = sum_place(run / params.runs * params.terms + term, params.terms_origin);
    sum = single_add(sum, terms[place + candidate]);
  }
  sums_out[sum_place(run, params.sums_origin) + candidate] = sum;
}

// An invocation takes one block.
@compute @workgroup_size(THREADS)
fn choose(at: Invocation) {
  if place_of(at) >= params.count { return; }
  let block = params.first + place_of(at);
  var chosen = first_choice(block);
{% if SEARCHES %}
  let place = sum_place(block, params.terms_origin);
  var best = 0u;
  for (var candidate = 1u; candidate < CANDIDATES; candidate++) {
    if single_less(terms[place + candidate], terms[place + best]) { best = candidate; }
  }
  if !single_is_nan(chosen.scale) { chosen = candidate_of(block, chosen, best); }
{% endif %}
  write_scales(position_of(block, SCALE_BITS), SCALE_BITS, scale_code(chosen.scale));
{% if HAS_ZERO_POINT %}
  let code = select(single_to_integer(chosen.zero, 0) & CODE_MASK, chosen.zero, ZERO_BITS == 32u);
  write_zero_points(position_of(block, ZERO_BITS), ZERO_BITS, code);
{% endif %}
}
