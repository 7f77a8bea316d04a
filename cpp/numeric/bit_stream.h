// All codes are packed alike: code i takes bits [i * width, (i + 1) * width) of a little-endian
// stream.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::numeric {

FB_INLINE constexpr int64_t packed_bytes(int64_t codes, int width) {
  return ceil_div(codes * width, 8);
}

// Reads only the bytes that hold the code.
FB_INLINE uint32_t read_code(const uint8_t* stream, int64_t index, int width) {
  const int64_t first_bit = index * width;
  const uint8_t* bytes = stream + (first_bit >> 3);
  const int skipped = static_cast<int>(first_bit & 7);
  uint64_t window = bytes[0];
  if (8 % width != 0) {
    for (int bit = 8; bit < skipped + width; bit += 8) window |= uint64_t{bytes[bit >> 3]} << bit;
  }
  return static_cast<uint32_t>((window >> skipped) & ((uint64_t{1} << width) - 1));
}

}  // namespace fewbits::numeric
