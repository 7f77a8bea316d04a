// These are the GPU's own conversions of fp8, and the steps of its division.
#pragma once

#include "numeric/storage.h"

namespace fewbits::numeric {

// Returns two codes of e4m3 or else e5m2, with the first in the low byte. They round to nearest
// even, and saturate. Chips have this and the next from sm_89 on.
template <bool kIsE4m3>
FB_INLINE uint16_t float8_pair(float first, float second) {
  uint16_t pair;
  if constexpr (kIsE4m3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Decodes the first or the second code of a pair. Both calls compile to one conversion.
template <bool kIsE4m3>
FB_INLINE float float8_of_pair(uint16_t pair, bool is_second) {
  uint32_t halves;
  if constexpr (kIsE4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(pair));
  }
  return from_float16<float>(is_second ? halves >> 16 : halves);
}

// These two divide as the hardware does, but leave it to the caller to test the operands' ranges.
FB_INLINE float reciprocal_of(float divisor) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(divisor));
  return fmaf(inverse, fmaf(-divisor, inverse, 1), inverse);
}

FB_INLINE float quotient_by(float x, float divisor, float inverse) {
  const float estimate = x * inverse;
  return fmaf(-fmaf(estimate, divisor, -x), inverse, estimate);
}

}  // namespace fewbits::numeric
