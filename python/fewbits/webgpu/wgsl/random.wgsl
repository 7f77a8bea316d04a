{#
This file draws the random bits of stochastic rounding, as cpp/numeric/stochastic.h defines them.
A span is first rounded with 16 random bits for each element, and again with all 32 only if 16 do
not decide it.
#}
var<private> is_in_doubt = false;

// Returns whether f + (r + 1/2) / 2^RANDOM_BITS reaches 1, where r is the top bits of `random`.
// `first` has the first 32 bits of f, and `next` the one after them.
fn carries(first: u32, next: u32, random: u32) -> bool {
  is_in_doubt |= RANDOM_BITS > 16u && (first >> 16u) + (random >> 16u) == 0xffffu;
  const UNUSED = (1u << (32u - RANDOM_BITS)) - 1u;
  let middle = (random & ~UNUSED) | ((UNUSED + 1u) >> 1u);
  return first > ~middle || (UNUSED == 0u && first == ~middle && next == 1u);
}

// This is Philox4x32-10, with the seed as its key. `draw` is the counter's third word.
fn philox(counter: vec2u, draw: u32) -> vec4u {
  var words = vec4u(counter, draw, 0u);
  var key = params.seed;
  for (var turn = 0u; turn < 10u; turn++) {
    let first = wide_product(words.x, 0xd2511f53u);
    let second = wide_product(words.z, 0xcd9e8d57u);
    words = vec4u(second.y ^ words.y ^ key.x, second.x, first.y ^ words.w ^ key.y, first.x);
    key += vec2u(0x9e3779b9u, 0xbb67ae85u);
  }
  return words;
}

// This holds 16 random bits for each lane. One counter serves 8 elements, so a span may need two.
struct Halves { first: vec4u, second: vec4u, skipped: u32 }

fn draw_halves(index: u32, draw: u32) -> Halves {
  var halves: Halves;
  let position = double_plus(params.offset, double_word(index));
  let counter = double_right(position, 3u);
  halves.skipped = position.x & 7u;
  halves.first = philox(counter, draw);
  if halves.skipped + SPAN > 8u {
    halves.second = philox(double_plus(counter, double_word(1u)), draw);
  }
  return halves;
}

fn half_of(halves: Halves, lane: u32) -> u32 {
  let place = halves.skipped + lane;
  let words = select(halves.first, halves.second, place >= 8u);
  let pair = select(words.xy, words.zw, (place & 4u) != 0u);
  return (select(pair.x, pair.y, (place & 2u) != 0u) >> (16u * (place & 1u))) & 0xffffu;
}
