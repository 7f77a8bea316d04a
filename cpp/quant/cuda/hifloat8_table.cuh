// Encodes HiF8 by a table in shared memory, in a quarter of the instructions that its arithmetic
// takes. Ties go away from zero, so the bits after the first that is dropped never matter.
#pragma once

#include "quant/cuda/form_arguments.h"
#include "quant/cuda/span.cuh"

namespace fewbits::quant::cuda {

class HiFloat8Table {
 public:
  // The whole block must call it, and a barrier must follow. The codec saturates.
  static FB_INLINE void fill(const Codec& codec, uint8_t (&table)[kHiFloat8Entries]) {
    for (int entry = threadIdx.x; entry < kHiFloat8Entries; entry += kThreads) {
      const float size = bit_cast<float>((entry + kFirstEntry) << kDroppedBits);
      table[entry] = encode_number(codec, size, size);
    }
  }

  // The code of a NaN is arbitrary.
  template <int kLength>
  static FB_INLINE Words<kLength> encode(const uint8_t (&table)[kHiFloat8Entries],
                                         const float (&x)[kLength]) {
    Words<kLength> codes;
    FB_UNROLL
    for (int word = 0; word < kLength / 4; ++word) {
      uint32_t sizes = 0, signs = 0;
      FB_UNROLL
      for (int i = 4 * word + 3; i >= 4 * word; --i) {
        const float size = fminf(fmaxf(magnitude(x[i]), 0x1p-24f), 0x1p15f);
        sizes = sizes * 256 + table[(bits_of(size) >> kDroppedBits) - kFirstEntry];
        signs = __funnelshift_l(bits_of(x[i]), signs, 8);
      }
      // Zero has no sign. The sum carries into the top bit of every other code.
      codes.words[word] = sizes | (signs & (sizes + 0x7f7f7f7fu) & 0x80808080u);
    }
    return codes;
  }

 private:
  static constexpr int kDroppedBits = 19, kFirstEntry = (127 - 24) * 16;
};

}  // namespace fewbits::quant::cuda
