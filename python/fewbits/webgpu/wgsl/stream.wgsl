{#
These functions access fields of up to 32 bits in a little-endian bit stream. This file is
included once for each such buffer, with "stream" read as the buffer's name.
#}
fn read_stream(position: Position, width: u32) -> u32 {
  let word = position.word - params.stream_origin;
  let skipped = position.bit;
  var field = stream[word] >> skipped;
  if 32u % width != 0u && skipped + width > 32u {
    field |= stream[word + 1u] << (32u - skipped);
  }
  return field & (0xffffffffu >> (32u - width));
}

// Words are shared with other invocations, so this changes no bit but the field's own.
fn write_stream(position: Position, width: u32, field: u32) {
  let word = position.word - params.stream_origin;
  let skipped = position.bit;
  if width == 32u && skipped == 0u {
    atomicStore(&stream_out[word], field);
    return;
  }
  let ones = 0xffffffffu >> (32u - width);
  atomicAnd(&stream_out[word], ~(ones << skipped));
  atomicOr(&stream_out[word], field << skipped);
  if skipped + width > 32u {
    atomicAnd(&stream_out[word + 1u], ~(ones >> (32u - skipped)));
    atomicOr(&stream_out[word + 1u], field >> (32u - skipped));
  }
}
