{#
This pass computes output = input * weight^T + bias, and decodes the weight on the way. A
workgroup takes one row of the weight and ROWS rows of the input. Its invocations divide the
spans along K among them.

Unlike the other passes this one uses the adapter's own float32 arithmetic.
#}
var<workgroup> partial_sums: array<f32, ROWS * LINEAR_THREADS>;

@compute @workgroup_size(LINEAR_THREADS)
fn linear(
  @builtin(workgroup_id) group: vec3u,
  @builtin(num_workgroups) groups: vec3u,
  @builtin(local_invocation_index) thread: u32,
) {
  // A return before the barrier must depend on uniform values alone, and no member of a struct
  // that holds the thread's index counts as one.
  let place = group.y * groups.x + group.x;
  // Neighbouring workgroups share a row of the weight.
  let bands = (params.rows + ROWS - 1u) / ROWS;
  if place / bands >= params.count { return; }
  let column = params.first + place / bands;
  let first_row = params.first_row + place % bands * ROWS;
  let last_row = params.first_row + params.rows - 1u;

  var totals: array<f32, ROWS>;
  for (var k = thread * SPAN; k < params.depth; k += LINEAR_THREADS * SPAN) {
    let index = column * params.depth + k;
    let affine = stored_affine(index);
    let position = code_position(index);
    var weights: array<f32, SPAN>;
{% call lanes() %}
    let value = real_to_single(decode(read_codes(advanced(position, lane * BITS), BITS)));
    weights[lane] = (bitcast<f32>(value) - bitcast<f32>(affine.zero)) * bitcast<f32>(affine.scale);
{% if bias_levels %}
    weights[lane] += bitcast<f32>(affine.bias);
{% endif %}
{% endcall %}
{% call unrolled("row", ROWS) %}
    var x = load_span(min(first_row + row, last_row) * params.depth + k);
{% call lanes() %}
    totals[row] += bitcast<f32>(widen(element_of(&x, lane))) * weights[lane];
{% endcall %}
{% endcall %}
  }

{% call unrolled("row", ROWS) %}
  partial_sums[row * LINEAR_THREADS + thread] = totals[row];
{% endcall %}
  workgroupBarrier();
  if thread >= ROWS || first_row + thread > last_row { return; }
  var total = 0.0f;
  for (var part = 0u; part < LINEAR_THREADS; part++) {
    total += partial_sums[thread * LINEAR_THREADS + part];
  }
{% if HAS_BIAS %}
  total += bitcast<f32>(bias[column - params.bias_origin]);
{% endif %}
  store_element((first_row + thread) * params.columns + column, narrow(bitcast<u32>(total)));
}
