// These functions load, shuffle and multiply vectors of 32-bit words.
#pragma once

#include "gemm/cpu/kernels.h"
#include "numeric/cpu/vector.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

using numeric::Floats, numeric::Ints, numeric::kLanes, numeric::load, numeric::store;

inline constexpr int kVectorBytes = 4 * kLanes;
using Unsigned = uint32_t __attribute__((vector_size(kVectorBytes)));
using Halfwords = int16_t __attribute__((vector_size(kVectorBytes)));

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

// FB_X86(name) is an intrinsic that both widths of x86 have, which takes Registers.
#if defined(__AVX512F__)
#define FB_X86(name) _mm512_##name
using Register = __m512i;
using HalfRegister = __m256i;
#elif defined(__AVX2__)
#define FB_X86(name) _mm256_##name
using Register = __m256i;
using HalfRegister = __m128i;
#endif

// Reads no more than `bytes`, which may be 0 or less, and pads the vector with zeros.
FB_INLINE Ints load_up_to(const uint8_t* from, int64_t bytes) {
  if (bytes >= kVectorBytes) return load<Ints>(from);
  Ints vector{};
  if (bytes <= 0) return vector;
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from));
#else
  __builtin_memcpy(&vector, from, bytes);
  return vector;
#endif
}

// Writes no more than `bytes`, which is from 1 to kVectorBytes.
FB_INLINE void store_up_to(uint8_t* to, Ints vector, int bytes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, ~uint64_t{0} >> (kVectorBytes - bytes), __m512i(vector));
#else
  if (bytes == kVectorBytes) return store(to, vector);
  const Ints copy = vector;
  __builtin_memcpy(to, &copy, bytes);
#endif
}

// Returns {0, 1, 2, ...} as a literal, so that whatever is computed from it is a constant too.
template <int... kNumbers>
FB_INLINE Ints lane_numbers() {
  if constexpr (sizeof...(kNumbers) == kLanes) {
    return Ints{kNumbers...};
  } else {
    return lane_numbers<kNumbers..., sizeof...(kNumbers)>();
  }
}

FB_INLINE Floats broadcast(float value) { return numeric::splat<Floats>(value); }
FB_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

template <class Count>
FB_INLINE Ints shift_down(Ints words, Count bits) {
  return Ints(Unsigned(words) >> bits);
}

// Lane l of the result is lane picks[l] mod kLanes.
template <class Vector>
FB_INLINE Vector pick(Vector from, Ints picks) {
#if defined(__AVX512F__)
  return Vector(_mm512_maskz_permutexvar_epi32(0xffff, __m512i(picks), __m512i(from)));
#elif defined(__AVX2__)
  return Vector(_mm256_permutevar8x32_epi32(__m256i(from), __m256i(picks)));
#elif defined(__aarch64__)
  return Vector(vqtbl1q_u8(uint8x16_t(from), uint8x16_t((picks & 3) * 0x04040404 + 0x03020100)));
#else
  return Vector{from[picks[0] & 3], from[picks[1] & 3], from[picks[2] & 3], from[picks[3] & 3]};
#endif
}

#if defined(__AVX2__) || defined(__aarch64__)
#define FB_HAS_BYTE_SHUFFLES

// Each byte of `picks` takes one from the same 16 bytes of `from`, or is 0 if its top bit is set.
FB_INLINE Ints pick_bytes(Ints from, Ints picks) {
#if defined(__AVX2__)
  return Ints(FB_X86(shuffle_epi8)(Register(from), Register(picks)));
#else
  return Ints(vqtbl1q_u8(uint8x16_t(from), uint8x16_t(picks)));
#endif
}

// Repeats 16 bytes through a vector.
FB_INLINE Ints repeat_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(from)));
#elif defined(__AVX2__)
  return Ints(_mm256_broadcastsi128_si256(load<__m128i>(from)));
#else
  return load<Ints>(from);
#endif
}
#endif

// Interleaves the two vectors, so that (a, b) becomes a0 b0 a1 b1 and so on.
FB_INLINE void zip(Ints& a, Ints& b) {
#if defined(__AVX512F__)
  const Ints picks = (lane_numbers() >> 1) + (lane_numbers() & 1) * 16;
  const Ints first = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(picks), __m512i(b)));
  b = Ints(_mm512_permutex2var_epi32(__m512i(a), __m512i(picks + 8), __m512i(b)));
#elif defined(__AVX2__)
  const __m256i low = _mm256_unpacklo_epi32(__m256i(a), __m256i(b));
  const __m256i high = _mm256_unpackhi_epi32(__m256i(a), __m256i(b));
  const Ints first = Ints(_mm256_inserti128_si256(low, _mm256_castsi256_si128(high), 1));
  b = Ints(_mm256_permute2x128_si256(low, high, 0x31));
#else
  const Ints first{a[0], b[0], a[1], b[1]};
  b = Ints{a[2], b[2], a[3], b[3]};
#endif
  a = first;
}

// Afterwards the vectors, end to end, hold lane 0 of each, then lane 1 of each, and so on. For
// kLanes vectors that is a transposition.
template <int kCount, int kRounds = __builtin_ctz(kCount)>
FB_INLINE void zip_all(Ints (&vectors)[kCount]) {
  FB_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    Ints zipped[kCount];
    FB_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      zipped[2 * i] = vectors[i];
      zipped[2 * i + 1] = vectors[i + kCount / 2];
      zip(zipped[2 * i], zipped[2 * i + 1]);
    }
    FB_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = zipped[i];
  }
}

// Lane l is the sum of the lanes of vector l mod kCount.
template <class Vector, int kCount>
FB_INLINE Vector sums_of_lanes(const Vector (&vectors)[kCount]) {
  Vector sums[kCount];
  FB_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] = vectors[i];
  FB_UNROLL
  for (int level = 1; level <= __builtin_ctz(kCount); ++level) {
    FB_UNROLL
    for (int i = 0; i < kCount >> level; ++i) {
      Ints a = Ints(sums[i]), b = Ints(sums[i + (kCount >> level)]);
      zip(a, b);
      sums[i] = Vector(a) + Vector(b);
    }
  }
  FB_UNROLL
  for (int level = 1; level <= __builtin_ctz(kLanes / kCount); ++level)
    sums[0] += pick(sums[0], lane_numbers() ^ (kLanes >> level));
  return sums[0];
}

FB_INLINE bool is_zero(Ints vector) { return sums_of_lanes<Ints, 1>({vector != 0})[0] == 0; }

// The multiply and the add are fused wherever the instruction set allows.
FB_INLINE Floats multiply_add(Floats sums, Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sums);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, sums);
#elif defined(__aarch64__)
  return Floats(vfmaq_f32(float32x4_t(sums), float32x4_t(a), float32x4_t(b)));
#else
  return sums + a * b;
#endif
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(FEWBITS_AMX_MODEL)
inline constexpr Signs kSigns = Signs::kOpposite;
#elif defined(__ARM_FEATURE_DOTPROD)
inline constexpr Signs kSigns = Signs::kBothSigned;
#else
inline constexpr Signs kSigns = Signs::kAny;
#endif

inline constexpr int kIntegersPerWord = kSigns == Signs::kAny ? 2 : 4;
inline constexpr int32_t kWordOfOnes = kIntegersPerWord == 2 ? 0x00010001 : 0x01010101;

// Adds each lane's dot product of two pairs of signed 16-bit numbers. With intrinsics GCC copies
// and spills the sums of a tile that fills the registers.
FB_INLINE Ints add_halfword_products(Ints sums, Ints row, Ints panel) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(panel));
  return sums;
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(row), "x"(panel));
  return sums;
#elif defined(__AVX2__)
  Ints products;
  asm volatile("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(row), "v"(panel));
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
  return sums;
#elif defined(__SSE2__)
  return sums + Ints(_mm_madd_epi16(__m128i(row), __m128i(panel)));
#elif defined(__aarch64__)
  const int16x8_t a = int16x8_t(row), b = int16x8_t(panel);
  return sums + Ints(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
  return sums + (row >> 16) * (panel >> 16) + (row << 16 >> 16) * (panel << 16 >> 16);
#endif
}

// Adds each lane's dot product, exactly. Without VNNI, x86 has no exact one on bytes: vpmaddubsw
// saturates. Under Signs::kOpposite the first operand is the unsigned one.
FB_INLINE Ints multiply_add(Ints sums, Ints row, Ints panel) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(panel));
  return sums;
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(row), "x"(panel));
  return sums;
#elif defined(FEWBITS_AMX_MODEL)
  sums = add_halfword_products(sums, row & 0x00ff00ff, Ints(Halfwords(panel) << 8 >> 8));
  return add_halfword_products(sums, row >> 8 & 0x00ff00ff, Ints(Halfwords(panel) >> 8));
#elif defined(__ARM_FEATURE_DOTPROD)
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(row), int8x16_t(panel)));
#else
  return add_halfword_products(sums, row, panel);
#endif
}

template <bool kFirstIsSigned, class Vector>
FB_INLINE Vector multiply_add(Vector sums, Vector first, Vector second) {
  return kFirstIsSigned ? multiply_add(sums, second, first) : multiply_add(sums, first, second);
}

// Zero-extends each of half a vector's bytes to 16 bits.
FB_INLINE Ints widen_bytes(const void* from) {
#if defined(__AVX2__)
  return Ints(FB_X86(cvtepu8_epi16)(load<HalfRegister>(from)));
#else
  using Bytes = uint8_t __attribute__((vector_size(8)));
  using Shorts = uint16_t __attribute__((vector_size(16)));
  return Ints(__builtin_convertvector(load<Bytes>(from), Shorts));
#endif
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
