{#
These functions multiply the levels of a scheme's scales and biases, as cpp/quant/levels.h does.
Each level has a buffer and a block of its own, and its format is written into its function.
#}
fn single_from_table(code: u32, first: u32) -> Single { return table[first + code]; }

{% for level in scale_levels + bias_levels %}
fn {{ level.buffer }}_at(index: u32) -> Single {
  let block = params.{{ level.buffer }}_block;
  let place = block_among(index, block, (params.sizes + block - 1u) / block);
  let code = read_{{ level.buffer }}(position_of(place, {{ level.bits }}u), {{ level.bits }}u);
  return {{ level.decoder }}({{ (["code"] + level.arguments | map("literal") | list) | join(", ") }});
}

{% endfor %}
// The product is kept finite, or a code of zero would decode to NaN.
fn under(above: Single, number: Single) -> Single {
  let product = single_multiply(above, number);
  return select(product, SINGLE_LARGEST | (product & SINGLE_SIGN), single_size(product) == SINGLE_INFINITY);
}

fn scale_at(index: u32) -> Single {
  var product = {{ "global_scale[0]" if HAS_GLOBAL else "SINGLE_ONE" }};
{% for level in scale_levels | reverse %}
  product = under(product, {{ level.buffer }}_at(index));
{% endfor %}
  return product;
}

fn bias_at(index: u32) -> Single {
  var product = SINGLE_ONE;
{% for level in bias_levels | reverse %}
  product = under(product, {{ level.buffer }}_at(index));
{% endfor %}
  return product;
}
