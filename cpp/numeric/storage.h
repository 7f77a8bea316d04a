// Converts the float types that tensors are stored in to and from float32. Narrowing rounds to
// nearest even.
#pragma once

#include "numeric/lanes.h"

namespace fewbits::numeric {

enum class FloatType : int32_t { kFloat32, kFloat16, kBfloat16, kFloat64 };

FB_INLINE constexpr int bytes_of(FloatType type) {
  return type == FloatType::kFloat64 ? 8 : type == FloatType::kFloat32 ? 4 : 2;
}

// Returns the largest result of float32 arithmetic that is finite in the type.
FB_INLINE constexpr float largest_float(FloatType type) {
  return type == FloatType::kFloat16    ? 65504
         : type == FloatType::kBfloat16 ? 0x1.fep127f
                                        : 0x1.fffffep127f;
}

// Each 16-bit pattern sits in the low half of a 32-bit lane.
template <class F>
FB_INLINE F from_bfloat16(IntOf<F> pattern) {
  return bit_cast<F>(pattern << 16);
}

template <class F>
FB_INLINE IntOf<F> to_bfloat16(F x) {
  const IntOf<F> bits = bits_of(x);
  const IntOf<F> rounded = Lanes<F>::shift_in_zeros(bits + 0x7fff + ((bits >> 16) & 1), 16);
  return x != x ? splat_int<F>(0x7fff) : rounded;
}

template <class F>
FB_INLINE F from_float16(IntOf<F> pattern) {
#ifdef __CUDACC__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pattern)));
  return value;
#else
  const IntOf<F> shifted = (pattern & 0x7fff) << 13;
  const F smallest_normal = power_of_two<F>(-14);
  const F lifted = bit_cast<F>(shifted + bits_of(smallest_normal));
  const F finite = lesser(lifted * 0.5f, lifted - smallest_normal);
  const F value = shifted >= (0x7c00 << 13) ? bit_cast<F>(shifted | 0x7f800000) : finite;
  return with_sign_of(value, bit_cast<F>(pattern << 16));
#endif
}

template <class F>
FB_INLINE IntOf<F> to_float16(F x) {
#ifdef __CUDACC__
  uint16_t pattern;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(pattern) : "f"(x));
  return pattern;
#else
  const F size = lesser(magnitude(x), splat<F>(65536));
  const F smallest_normal = power_of_two<F>(-14);
  const F power = greater(binade(size), smallest_normal);
  // Adding a number whose last place is float16's step leaves the count of steps in its low bits.
  const F anchor = power * 8192.0f;
  const IntOf<F> steps = bits_of(size + anchor) - bits_of(anchor);
  const IntOf<F> pattern = steps + ((bits_of(power) - bits_of(smallest_normal)) >> 13);
  return x != x ? splat_int<F>(0x7fff) : pattern | ((bits_of(x) >> 16) & 0x8000);
#endif
}

// Loads one element of an array of any of the types. Real is float or double.
template <class Real>
FB_INLINE Real load_float(FloatType type, const void* data, int64_t index) {
  if (type == FloatType::kFloat32) return static_cast<const float*>(data)[index];
  if (type == FloatType::kFloat64)
    return static_cast<Real>(static_cast<const double*>(data)[index]);
  const int32_t pattern = static_cast<const uint16_t*>(data)[index];
  return type == FloatType::kFloat16 ? from_float16<float>(pattern) : from_bfloat16<float>(pattern);
}

// A double reaches the 16-bit types by way of float32.
template <class Real>
FB_INLINE void store_float(FloatType type, void* data, int64_t index, Real value) {
  const float single = static_cast<float>(value);
  if (type == FloatType::kFloat32) {
    static_cast<float*>(data)[index] = single;
  } else if (type == FloatType::kFloat64) {
    static_cast<double*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(
        type == FloatType::kFloat16 ? to_float16(single) : to_bfloat16(single));
  }
}

#ifdef __CUDACC__
// Packs two floats into one word of a 16-bit type, with the first in the low half.
FB_INLINE uint32_t narrow_pair(FloatType type, float first, float second) {
  uint32_t pair;
  if (type == FloatType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}
#endif

}  // namespace fewbits::numeric
