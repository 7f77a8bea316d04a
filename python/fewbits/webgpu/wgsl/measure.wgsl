{#
These passes find each block's range, as keys that only ever rise from zero. The key is the
largest magnitude. With a zero point there are two, of the greatest element and of minus the
least. NaN outranks every number.
#}
fn keys_of(x: Single) -> vec2u {
{% if HAS_ZERO_POINT %}
  return vec2u(single_key(x), ~single_key(x));
{% else %}
  return vec2u(single_size(x), 0u);
{% endif %}
}

fn key_place(block: u32) -> u32 { return block * KEYS - params.ranges_origin; }

fn range_of(block: u32) -> Range {
  let place = key_place(block);
{% if HAS_ZERO_POINT %}
  return Range(single_from_key(~ranges[place + 1u]), single_from_key(ranges[place]));
{% else %}
  return Range(0u, ranges[place]);
{% endif %}
}

// A workgroup gathers the keys of the first blocks that it meets before it touches memory.
var<workgroup> gathered: array<atomic<u32>, THREADS * KEYS>;

// WGSL promises that it starts as zeros, but on lavapipe it does not always.
fn clear_gathered(thread: u32) {
{% call unrolled("side", KEYS) %}
  atomicStore(&gathered[thread * KEYS + side], 0u);
{% endcall %}
  workgroupBarrier();
}

fn report(block: u32, first_block: u32, keys: vec2u) {
  let slot = block - first_block;
{% call unrolled("side", KEYS) %}
  if slot < THREADS {
    atomicMax(&gathered[slot * KEYS + side], keys[side]);
  } else if keys[side] > atomicLoad(&ranges_out[key_place(block) + side]) {
    atomicMax(&ranges_out[key_place(block) + side], keys[side]);
  }
{% endcall %}
}

// A workgroup takes TURNS * THREADS spans.
@compute @workgroup_size(THREADS)
fn measure(at: Invocation) {
  clear_gathered(at.thread);
  let first_span = group_of(at) * (TURNS * THREADS);
  let last_span = params.count / SPAN - 1u;
  let first_block = block_of(params.first + min(first_span, last_span) * SPAN);
  var block = first_block;
  var keys = vec2u();
  for (var turn = 0u; turn < TURNS; turn++) {
    let place = first_span + turn * THREADS + at.thread;
    if place > last_span { break; }
    let index = params.first + place * SPAN;
    var x = load_span(index);
    let next_block = block_of(index);
    if next_block != block {
      report(block, first_block, keys);
      block = next_block;
      keys = vec2u();
    }
{% call lanes() %}
    keys = max(keys, keys_of(widen(element_of(&x, lane))));
{% endcall %}
  }
  report(block, first_block, keys);
  workgroupBarrier();
{% call unrolled("side", KEYS) %}
  let key = atomicLoad(&gathered[at.thread * KEYS + side]);
  if key != 0u { atomicMax(&ranges_out[key_place(first_block + at.thread) + side], key); }
{% endcall %}
}

// Finds the tensor's largest magnitude from its blocks' ranges. An invocation takes one block.
@compute @workgroup_size(THREADS)
fn measure_global(at: Invocation) {
  clear_gathered(at.thread);
  if place_of(at) < params.count {
    let range = range_of(params.first + place_of(at));
    atomicMax(&gathered[0], max(single_size(range.lowest), single_size(range.highest)));
  }
  workgroupBarrier();
  if at.thread == 0u { atomicMax(&global_scale_out[0], atomicLoad(&gathered[0])); }
}

// Replaces that magnitude with the global scale.
@compute @workgroup_size(1)
fn choose_global() {
  let largest = atomicLoad(&global_scale_out[0]);
  let scale = clamp(single_divide(largest, GLOBAL_TARGET), SINGLE_HIDDEN, SINGLE_LARGEST);
  atomicStore(&global_scale_out[0], select(SINGLE_NAN, scale, single_is_finite(largest)));
}

{% if INPUT_IS_FLOAT64 %}
// Finds the keys of a tensor's greatest element and of minus its least, in the four words of
// `ranges`. Atomics are 32 bits wide, so one pass finds the high words and a second the low ones
// under them.
@compute @workgroup_size(THREADS)
fn measure_doubles(at: Invocation) {
  if place_of(at) >= params.count { return; }
  var x = load_span(params.first + place_of(at));
  let key = double_key(element_of(&x, 0u));
{% call unrolled("side", 2) %}
  let own = select(key, ~key, side == 1u);
  let place = 2u * side + params.word;
  let competes = params.word == 1u || own.y == atomicLoad(&ranges_out[2u * side + 1u]);
  if competes && own[params.word] > atomicLoad(&ranges_out[place]) {
    atomicMax(&ranges_out[place], own[params.word]);
  }
{% endcall %}
}
{% endif %}
