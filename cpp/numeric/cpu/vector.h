// The CPU's lane type has as many floats as one register of this instruction set holds. Only
// *.isa.cpp files may include this.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "numeric/philox.h"
#include "numeric/storage.h"

namespace fewbits::numeric {

#if defined(__AVX512F__)
static constexpr int kLanes = 16;
#elif defined(__AVX2__)
static constexpr int kLanes = 8;
#else
static constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Longs = uint64_t __attribute__((vector_size(4 * kLanes)));  // half as many lanes
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

template <class Vector>
FB_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
FB_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

template <>
struct Lanes<Floats> : Ieee<float> {
  using Scalar = float;
  using Int = Ints;

  static FB_INLINE Floats splat(float value) { return value - Floats{}; }
  static FB_INLINE Floats to_float(Ints value) { return __builtin_convertvector(value, Floats); }
  static FB_INLINE Ints to_int(Floats value) { return __builtin_convertvector(value, Ints); }
  static FB_INLINE Ints shift_in_zeros(Ints bits, int count) {
    using Unsigned = uint32_t __attribute__((vector_size(sizeof(Ints))));
    return Ints(Unsigned(bits) >> count);
  }
  static FB_INLINE Ints blend_bits(Ints inside, Ints outside, int32_t mask) {
    return ((inside ^ outside) & mask) ^ outside;
  }
  static FB_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & kMagnitudeMask); }

  static FB_INLINE Floats lookup(const float* table, Ints index) {
    return Floats(gather(table, index));
  }
  static FB_INLINE Ints lookup(const int32_t* table, Ints index) { return gather(table, index); }

  // x86's minimum and maximum return their second operand if either is NaN.
#if defined(__AVX512F__)
  // These use the masked forms, because GCC 12 warns about the undefined operand of the plain ones.
  static constexpr __mmask16 kAll = 0xffff;
  static FB_INLINE Floats nearest_whole(Floats x) { return _mm512_maskz_roundscale_ps(kAll, x, 8); }
  static FB_INLINE Floats truncate(Floats x) { return _mm512_maskz_roundscale_ps(kAll, x, 11); }
  static FB_INLINE Floats at_most(Floats x, Floats top) {
    return _mm512_maskz_min_ps(kAll, top, x);
  }
  static FB_INLINE Floats at_least(Floats x, Floats low) {
    return _mm512_maskz_max_ps(kAll, low, x);
  }
  static FB_INLINE Floats exact_multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
  }
#elif defined(__AVX2__)
  static FB_INLINE Floats nearest_whole(Floats x) { return _mm256_round_ps(x, 8); }
  static FB_INLINE Floats truncate(Floats x) { return _mm256_round_ps(x, 11); }
  static FB_INLINE Floats at_most(Floats x, Floats limit) { return _mm256_min_ps(limit, x); }
  static FB_INLINE Floats at_least(Floats x, Floats limit) { return _mm256_max_ps(limit, x); }
  static FB_INLINE Floats exact_multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
  }
#elif defined(__aarch64__)
  static FB_INLINE Floats nearest_whole(Floats x) { return vrndnq_f32(x); }
  static FB_INLINE Floats truncate(Floats x) { return vrndq_f32(x); }
  static FB_INLINE Floats at_most(Floats x, Floats limit) { return vminq_f32(x, limit); }
  static FB_INLINE Floats at_least(Floats x, Floats limit) { return vmaxq_f32(x, limit); }
  static FB_INLINE Floats exact_multiply_add(Floats a, Floats b, Floats c) {
    return vfmaq_f32(c, a, b);
  }
#else
  static FB_INLINE Floats nearest_whole(Floats x) {
    const Floats size = magnitude(x);
    return signed_like(size < 0x1p23f ? (size + 0x1p23f) - 0x1p23f : size, x);
  }
  static FB_INLINE Floats truncate(Floats x) {
    const Floats size = magnitude(x), nearest = nearest_whole(size);
    return signed_like(nearest > size ? nearest - 1.0f : nearest, x);
  }
  static FB_INLINE Floats at_most(Floats x, Floats limit) { return lesser(limit, x); }
  static FB_INLINE Floats at_least(Floats x, Floats limit) { return greater(limit, x); }
  static FB_INLINE Floats exact_multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
  static FB_INLINE Floats signed_like(Floats size, Floats x) {
    return Floats(Ints(size) | (Ints(x) & ~kMagnitudeMask));
  }
#endif

  static FB_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) || defined(__aarch64__)
    return exact_multiply_add(a, b, c);
#else
    for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#endif
  }

  static FB_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
    return _mm512_maskz_sqrt_ps(kAll, x);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(x);
#else
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
#endif
  }

  // Returns a bit for each lane of the result of a comparison.
  static FB_INLINE uint32_t lane_bits(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(mask));
#elif defined(__AVX2__)
    return _mm256_movemask_ps(Floats(mask));
#else
    const Ints bits = mask & Ints{1, 2, 4, 8};
    return (bits[0] | bits[1]) | (bits[2] | bits[3]);
#endif
  }

  // The argument is the result of a comparison.
  static FB_INLINE bool any(Ints mask) {
#if defined(__AVX512F__)
    return _mm512_movepi32_mask(__m512i(mask)) != 0;
#elif defined(__AVX2__)
    return _mm256_movemask_ps(Floats(mask)) != 0;
#else
    const Longs pair = Longs(mask);
    return (pair[0] | pair[1]) != 0;
#endif
  }

  static FB_INLINE Ints gather(const void* table, Ints index) {
#if defined(__AVX512F__)
    return Ints(_mm512_mask_i32gather_epi32(__m512i{}, kAll, __m512i(index), table, 4));
#elif defined(__AVX2__)
    return Ints(_mm256_i32gather_epi32(static_cast<const int*>(table), __m256i(index), 4));
#else
    Ints found;
    for (int lane = 0; lane < kLanes; ++lane) {
      found[lane] = load<int32_t>(static_cast<const char*>(table) + 4 * index[lane]);
    }
    return found;
#endif
  }
};

template <>
struct PhiloxWords<Longs> {
  static FB_INLINE void multiply(Longs word, uint32_t factor, Longs& high, Longs& low) {
    const Longs factors = Longs{} + factor;
#if defined(__AVX512F__)
    low = Longs(_mm512_maskz_mul_epu32(0xff, __m512i(word), __m512i(factors)));
#elif defined(__AVX2__)
    low = Longs(_mm256_mul_epu32(__m256i(word), __m256i(factors)));
#elif defined(__x86_64__)
    low = Longs(_mm_mul_epu32(__m128i(word), __m128i(factors)));
#elif defined(__aarch64__)
    low = Longs(vmull_u32(vmovn_u64(uint64x2_t(word)), vmovn_u64(uint64x2_t(factors))));
#else
    low = (word & 0xffffffffu) * factors;
#endif
    high = low >> 32;
  }
};

// These convert between whole lanes and narrow unsigned ones, which compilers do poorly on x86.
#if defined(__AVX512F__)
FB_INLINE Ints widen(Halves x) { return Ints(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(x))); }
FB_INLINE Ints widen(Bytes x) { return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(x))); }
FB_INLINE Halves to_halves(Ints x) {
  return Halves(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(x)));
}
FB_INLINE Bytes to_bytes(Ints x) { return Bytes(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x))); }
#elif defined(__AVX2__)
FB_INLINE Ints widen(Halves x) { return Ints(_mm256_cvtepu16_epi32(__m128i(x))); }
FB_INLINE Ints widen(Bytes x) {
  return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
}
FB_INLINE Halves to_halves(Ints x) {
  const __m256i both = __m256i(x);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
}
FB_INLINE Bytes to_bytes(Ints x) {
  const __m128i halves = __m128i(to_halves(x));
  return bit_cast<Bytes>(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
#else
FB_INLINE Ints widen(Halves x) { return __builtin_convertvector(x, Ints); }
FB_INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }
FB_INLINE Halves to_halves(Ints x) { return __builtin_convertvector(x, Halves); }
FB_INLINE Bytes to_bytes(Ints x) { return __builtin_convertvector(x, Bytes); }
#endif

FB_INLINE Floats widen_float16(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#else
  return from_float16<Floats>(widen(x));
#endif
}

FB_INLINE Halves narrow_float16(Floats x) {
#if defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, 0));
#elif defined(__AVX2__)
  return Halves(_mm256_cvtps_ph(x, 0));
#else
  return to_halves(to_float16(x));
#endif
}

// Picks the lanes that the indices name, from `a` followed by `b`.
template <int... kIndices, class Vector>
FB_INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, Vector{kIndices...});
#endif
}

// Picks the lanes kFirst, kFirst + 2, ... from `a` followed by `b`.
template <int kFirst, int... kIndices>
FB_INLINE Ints every_other(Ints a, Ints b) {
  constexpr int kNext = sizeof...(kIndices);
  if constexpr (kNext == kLanes) {
    return shuffle<kIndices...>(a, b);
  } else {
    return every_other<kFirst, kIndices..., kFirst + 2 * kNext>(a, b);
  }
}

// Returns a[kFirst], b[kFirst], a[kFirst + 1], b[kFirst + 1], ...
template <int kFirst, int... kIndices, class Vector>
FB_INLINE Vector interleave(Vector a, Vector b) {
  constexpr int kNext = sizeof...(kIndices), kWide = sizeof(a) / sizeof(a[0]);
  if constexpr (kNext == kWide) {
    return shuffle<kIndices...>(a, b);
  } else {
    return interleave<kFirst, kIndices..., kFirst + kNext / 2 + kNext % 2 * kWide>(a, b);
  }
}

}  // namespace fewbits::numeric
