// output = input * weight^T + bias, decoding the weight on the way. A workgroup takes one row of
// the weight and ROWS rows of the input; its invocations share out the spans along K.
//
// Unlike the other passes this one uses the adapter's own float32 arithmetic.

var<workgroup> partial_sums: array<f32, ROWS * LINEAR_THREADS>;

@compute @workgroup_size(LINEAR_THREADS)
fn linear(at: Invocation) {
  // Neighbouring workgroups share a row of the weight.
  let bands = (params.rows + ROWS - 1u) / ROWS;
  if group_of(at) / bands >= params.count { return; }
  let column = params.first + group_of(at) / bands;
  let first_row = params.first_row + group_of(at) % bands * ROWS;
  let last_row = params.first_row + params.rows - 1u;

  var totals: array<f32, ROWS>;
  for (var k = at.thread * SPAN; k < params.depth; k += LINEAR_THREADS * SPAN) {
    let index = column * params.depth + k;
    let affine = stored_affine(block_of(index));
    let position = code_position(index);
    var weights: array<f32, SPAN>;
#lanes
    let value = real_to_single(decode(read_codes(position + lane * BITS, BITS)));
    weights[lane] = (bitcast<f32>(value) - bitcast<f32>(affine.zero)) * bitcast<f32>(affine.scale);
#end
#each row ROWS
    var x = load_span(min(first_row + row, last_row) * params.depth + k);
#lanes
    totals[row] += bitcast<f32>(widen(element_of(&x, lane))) * weights[lane];
#end
#end
  }

#each row ROWS
  partial_sums[row * LINEAR_THREADS + at.thread] = totals[row];
#end
  workgroupBarrier();
  if at.thread >= ROWS || first_row + at.thread > last_row { return; }
  var total = 0.0f;
  for (var part = 0u; part < LINEAR_THREADS; part++) {
    total += partial_sums[at.thread * LINEAR_THREADS + part];
  }
#if HAS_BIAS
  total += bitcast<f32>(bias[(4u * column - params.bias_origin) / 4u]);
#endif
  store_element((first_row + at.thread) * params.columns + column, narrow(bitcast<u32>(total)));
}
