{#
These functions find where elements, codes and scales lie. A binding may be a window on a larger
buffer. Its origin is the word at which it starts, modulo 2^32, and wrapping arithmetic does the
rest.
#}
struct Invocation {
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) groups: vec3u,
  @builtin(local_invocation_index) thread: u32,
}

fn group_of(at: Invocation) -> u32 { return at.group.y * at.groups.x + at.group.x; }
fn place_of(at: Invocation) -> u32 { return group_of(at) * THREADS + at.thread; }

// The tensor is a row-major array of three axes, cut into equal boxes whose last ones may be short.
fn block_among(index: u32, block: vec3u, grid: vec3u) -> u32 {
{% if IS_CUT_IN_RUNS %}
  return index / block.z;
{% else %}
  let row = index / params.sizes.z;
  let plane = row / params.sizes.y;
  let cell = vec3u(plane, row % params.sizes.y, index % params.sizes.z) / block;
  return (cell.x * grid.y + cell.y) * grid.z + cell.z;
{% endif %}
}

fn block_of(index: u32) -> u32 { return block_among(index, params.block, params.grid); }

// A position is a word and a bit within it, since a count of bits or bytes would not fit a u32.
struct Position { word: u32, bit: u32 }

fn advanced(position: Position, bits: u32) -> Position {
  return Position(position.word + (position.bit + bits) / 32u, (position.bit + bits) % 32u);
}

// Returns where field `index` starts, among fields of this width.
fn position_of(index: u32, width: u32) -> Position {
  if width % 32u == 0u { return Position(index * (width / 32u), 0u); }
  return advanced(Position(index / 32u * width, 0u), index % 32u * width);
}

fn code_position(index: u32) -> Position {
  let unpadded = position_of(index, BITS);
{% if PADS_ROWS %}
  let padding = position_of(index / params.row_length, (0u - params.row_length * BITS) & 7u);
  return advanced(Position(unpadded.word + padding.word, unpadded.bit), padding.bit);
{% else %}
  return unpadded;
{% endif %}
}

// Returns how the element at this index decodes.
fn stored_affine(index: u32) -> Affine {
  let block = block_of(index);
  var affine: Affine;
  affine.scale = SINGLE_ONE;
{% if bias_levels %}
  affine.bias = bias_at(index);
{% endif %}
{% if scale_levels %}
  affine.scale = scale_at(index);
{% elif IS_SCALED %}
  affine.scale = with_global(scale_value(read_scales(position_of(block, SCALE_BITS), SCALE_BITS)));
{% endif %}
{% if HAS_ZERO_POINT %}
  affine.zero = read_zero_points(position_of(block, ZERO_BITS), ZERO_BITS);
  if ZERO_BITS != 32u { affine.zero = single_from_integer(affine.zero, SIGN_BIT, 0); }
{% endif %}
  return affine;
}

// This is an element as it is stored: a Double, or a narrower pattern in the first word.
alias Stored = vec2u;

fn widen(stored: Stored) -> Single {
{% if INPUT_IS_FLOAT64 %}
  return double_to_single(stored);
{% endif %}
{% if INPUT_IS_FLOAT32 %}
  return stored.x;
{% endif %}
{% if INPUT_IS_BFLOAT16 %}
  return stored.x << 16u;
{% endif %}
{% if INPUT_IS_FLOAT16 %}
  let code = stored.x & 0x7fffu;
  let normal = (code << 13u) + select(112u << 23u, 224u << 23u, code >= 0x7c00u);
  let places = countLeadingZeros(code | 1u) - 8u;
  let subnormal = select((code << places) + ((125u - places) << 23u), 0u, code == 0u);
  return select(normal, subnormal, code < 0x400u) | ((stored.x & 0x8000u) << 16u);
{% endif %}
}

fn narrow(y: Single) -> Stored {
{% if OUTPUT_IS_FLOAT64 %}
  return single_to_double(y);
{% endif %}
{% if OUTPUT_IS_FLOAT32 %}
  return Stored(y, 0u);
{% endif %}
{% if OUTPUT_IS_BFLOAT16 %}
  return Stored(select((y + 0x7fffu + ((y >> 16u) & 1u)) >> 16u, 0x7fffu, single_is_nan(y)), 0u);
{% endif %}
{% if OUTPUT_IS_FLOAT16 %}
  let rounded = single_round(y, max(single_exponent(y), -14) - 10, NEAREST_EVEN, false, 0u);
  let code = min(single_to_code(rounded, 10u, -14), 0x7c00u) | ((y >> 16u) & 0x8000u);
  return Stored(select(code, 0x7fffu, single_is_nan(y)), 0u);
{% endif %}
}

// A span is the SPAN elements that an invocation handles at once. They share a block and a row.
struct InputSpan { words: array<u32, INPUT_WORDS> }

fn load_span(index: u32) -> InputSpan {
  let position = position_of(index, 8u * INPUT_BYTES);
  let first = position.word - params.input_origin;
  var span: InputSpan;
{% if MOVES_VECTORS %}
{% call unrolled("vector", INPUT_VECTORS) %}
  let words = input[first / 4u + vector];
{% call unrolled("word", 4) %}
  span.words[4u * vector + word] = words[word];
{% endcall %}
{% endcall %}
{% else %}
{% call unrolled("word", INPUT_WORDS) %}
  span.words[word] = input[first + word] >> position.bit;
{% endcall %}
{% endif %}
  return span;
}

fn element_of(span: ptr<function, InputSpan>, lane: u32) -> Stored {
{% if INPUT_IS_FLOAT64 %}
  return Stored((*span).words[2u * lane], (*span).words[2u * lane + 1u]);
{% else %}
  let word = (*span).words[lane * INPUT_BYTES / 4u] >> (8u * ((lane * INPUT_BYTES) & 3u));
  return Stored(word & (0xffffffffu >> (32u - 8u * INPUT_BYTES)), 0u);
{% endif %}
}

fn store_element(index: u32, stored: Stored) {
  let position = position_of(index, 8u * OUTPUT_BYTES);
  write_output(position, min(8u * OUTPUT_BYTES, 32u), stored.x);
{% if OUTPUT_IS_FLOAT64 %}
  write_output(advanced(position, 32u), 32u, stored.y);
{% endif %}
}

fn store_span(index: u32, elements: ptr<function, array<Stored, SPAN>>) {
{% if WRITES_VECTORS %}
  var words: array<u32, OUTPUT_WORDS>;
{% call unrolled("lane", SPAN) %}
  words[lane * OUTPUT_BYTES / 4u] |= (*elements)[lane].x << (8u * ((lane * OUTPUT_BYTES) & 3u));
{% if OUTPUT_IS_FLOAT64 %}
  words[2u * lane + 1u] = (*elements)[lane].y;
{% endif %}
{% endcall %}
  let place = (position_of(index, 8u * OUTPUT_BYTES).word - params.output_origin) / 4u;
{% call unrolled("vector", OUTPUT_VECTORS) %}
  const AT = 4u * vector;
  output_out[place + vector] = vec4u(words[AT], words[AT + 1u], words[AT + 2u], words[AT + 3u]);
{% endcall %}
{% else %}
  store_element(index, (*elements)[0]);
{% endif %}
}

fn store_codes(index: u32, elements: ptr<function, array<u32, SPAN>>) {
  var words: array<u32, CODE_WORDS + 1u>;
{% call unrolled("lane", SPAN) %}
  let placed = double_left(double_word((*elements)[lane]), (lane * BITS) & 31u);
  words[lane * BITS / 32u] |= placed.x;
  words[lane * BITS / 32u + 1u] |= placed.y;
{% endcall %}
  let position = code_position(index);
{% call unrolled("word", CODE_WORDS) %}
  write_codes(advanced(position, 32u * word), min(SPAN * BITS - 32u * word, 32u), words[word]);
{% endcall %}
}
