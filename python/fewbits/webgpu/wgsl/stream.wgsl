// Fields of up to 32 bits in a little-endian bit stream. This file is included once for each such
// buffer, under its name. A position counts bits from the buffer's start, modulo 2^32.

fn read_stream(position: u32, width: u32) -> u32 {
  let bit = position - 8u * params.stream_origin;
  let skipped = bit & 31u;
  var field = stream[bit >> 5u] >> skipped;
  if 32u % width != 0u && skipped + width > 32u {
    field |= stream[(bit >> 5u) + 1u] << (32u - skipped);
  }
  return field & (0xffffffffu >> (32u - width));
}

// Words are shared with other invocations, so this changes no bit but the field's own.
fn write_stream(position: u32, width: u32, field: u32) {
  let bit = position - 8u * params.stream_origin;
  let skipped = bit & 31u;
  if width == 32u && skipped == 0u {
    atomicStore(&stream_out[bit >> 5u], field);
    return;
  }
  let ones = 0xffffffffu >> (32u - width);
  atomicAnd(&stream_out[bit >> 5u], ~(ones << skipped));
  atomicOr(&stream_out[bit >> 5u], field << skipped);
  if skipped + width > 32u {
    atomicAnd(&stream_out[(bit >> 5u) + 1u], ~(ones >> (32u - skipped)));
    atomicOr(&stream_out[(bit >> 5u) + 1u], field >> (32u - skipped));
  }
}
