// A batch is four vectors of elements, which are loaded and stored together. Testing a dtype or a
// width once for all four makes the test cheap, and four vectors of narrow codes fill one. Only
// *.isa.cpp files include this.
#pragma once

#include "numeric/cpu/vector.h"
#include "quant/cpu/stages.h"

#define FB_EACH(part) FB_UNROLL for (int part = 0; part < kParts; ++part)

namespace fewbits::quant::cpu::FEWBITS_ISA {

// CPUs that have nothing better than the baseline are too rare to be worth special loops.
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
static constexpr bool kIsTuned = true;
#else
static constexpr bool kIsTuned = false;
#endif

static constexpr int kParts = 4, kBatch = kParts * kLanes;
static_assert(kPadding % kBatch == 0 && kCoarse % kLanes == 0);

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));

// Packs the low halves of the lanes of both vectors. The high halves must be zero.
FB_INLINE Ints join_halves(Ints a, Ints b) {
#if defined(__AVX512F__)
  const Longs packed = Longs(_mm512_packus_epi32(__m512i(a), __m512i(b)));
  return Ints(shuffle<0, 2, 4, 6, 1, 3, 5, 7>(packed, packed));
#elif defined(__AVX2__)
  return Ints(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a), __m256i(b)), 0xd8));
#else
  const Halves both[2] = {to_halves(a), to_halves(b)};
  return load<Ints>(both);
#endif
}

// Packs the low bytes of the lanes. The other bytes must be zero.
FB_INLINE Ints join_bytes(const Ints (&codes)[kParts]) {
#if defined(__AVX512F__)
  const Ints packed =
      Ints(_mm512_packus_epi16(_mm512_packus_epi32(__m512i(codes[0]), __m512i(codes[1])),
                               _mm512_packus_epi32(__m512i(codes[2]), __m512i(codes[3]))));
  return shuffle<0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15>(packed, packed);
#elif defined(__AVX2__)
  const Ints packed =
      Ints(_mm256_packus_epi16(_mm256_packus_epi32(__m256i(codes[0]), __m256i(codes[1])),
                               _mm256_packus_epi32(__m256i(codes[2]), __m256i(codes[3]))));
  return shuffle<0, 4, 1, 5, 2, 6, 3, 7>(packed, packed);
#else
  Bytes bytes[kParts];
  FB_EACH(part) bytes[part] = to_bytes(codes[part]);
  return load<Ints>(bytes);
#endif
}

// This needs a vector of at least eight lanes.
FB_INLINE Floats pick_of_sixteen(Floats low, [[maybe_unused]] Floats high,
                                 [[maybe_unused]] Ints index) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(index), low);
#elif defined(__AVX2__)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, __m256i(index)),
                          _mm256_permutevar8x32_ps(high, __m256i(index)), Floats(index << 28));
#else
  return low;
#endif
}

FB_INLINE Floats load_vector(Values from, int64_t index) {
  if (from.type == FloatType::kFloat32) return load<Floats>(static_cast<float*>(from.data) + index);
  const Halves halves = load<Halves>(static_cast<uint16_t*>(from.data) + index);
  return from.type == FloatType::kBfloat16 ? from_bfloat16<Floats>(widen(halves))
                                           : widen_float16(halves);
}

// Returns the scales or the zero points of the vector of elements at i.
FB_INLINE Floats factor_at(const float* factors, bool is_coarse, int i) {
  return is_coarse ? splat<Floats>(factors[unsigned(i) / kCoarse]) : load<Floats>(factors + i);
}

FB_INLINE void load_batch(Values from, int index, Floats (&values)[kParts]) {
  if (from.type == FloatType::kFloat32) {
    FB_EACH(part)
    values[part] = load_vector({from.data, FloatType::kFloat32}, index + part * kLanes);
  } else if (from.type == FloatType::kBfloat16) {
    FB_EACH(part)
    values[part] = load_vector({from.data, FloatType::kBfloat16}, index + part * kLanes);
  } else {
    FB_EACH(part)
    values[part] = load_vector({from.data, FloatType::kFloat16}, index + part * kLanes);
  }
}

// A store that misses holds up all those behind it, so its line is fetched this many elements
// ahead.
static constexpr int kStoreLookahead = 512;

template <int kElementBytes>
FB_INLINE void prefetch_batch(const void* from, int64_t index) {
  // The address is an integer, since it may lie past the tensor's end.
  const uintptr_t first = reinterpret_cast<uintptr_t>(from) + index * kElementBytes;
  FB_UNROLL
  for (int line = 0; line < kBatch * kElementBytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(first + line), 0, 2);
  }
}

FB_INLINE void prefetch_batch(Values from, int64_t index) {
  if (from.type == FloatType::kFloat32) return prefetch_batch<4>(from.data, index);
  if (from.type != FloatType::kFloat64) prefetch_batch<2>(from.data, index);
}

// On Ice Lake, fetching eight streams and storing past the cache take a third off a large tensor's
// time. Narrower vectors are bound by their arithmetic, and only lose by either.
static constexpr bool kIsMemoryBound = kLanes == 16;
static constexpr int kStreams = kIsMemoryBound ? 8 : 1;

// Prefetches on behalf of the batch at `index`.
FB_INLINE void prefetch_batch(Values from, Lookahead lookahead, size_t index) {
  const size_t batch = index / kBatch;
  if (kStreams > 1 && lookahead.apart != 0) {
    index = batch % kStreams * lookahead.apart + batch / kStreams * kBatch;
  }
  prefetch_batch(from, lookahead.first + index);
}

FB_INLINE bool bypasses_cache(Codes to) {
  return kIsMemoryBound && to.may_bypass_cache && reinterpret_cast<uintptr_t>(to.data) % 64 == 0;
}

template <class Vector>
FB_INLINE void store_codes(void* to, Vector codes, [[maybe_unused]] bool past_cache) {
#if defined(__AVX512F__)
  if (past_cache) {
    asm("vmovntdq %1, %0" : "=m"(*static_cast<Vector*>(to)) : "v"(codes));
    return;
  }
#endif
  store(to, codes);
}

[[maybe_unused]] static void fence_stores() {
#if defined(__AVX512F__)
  _mm_sfence();
#endif
}

FB_INLINE void store_batch(Values to, int index, const Floats (&values)[kParts]) {
  uint16_t* halves = static_cast<uint16_t*>(to.data) + index;
  if (to.type == FloatType::kFloat32) {
    FB_EACH(part) store(static_cast<float*>(to.data) + index + part * kLanes, values[part]);
  } else if (to.type == FloatType::kBfloat16) {
    store(halves, join_halves(to_bfloat16(values[0]), to_bfloat16(values[1])));
    store(halves + 2 * kLanes, join_halves(to_bfloat16(values[2]), to_bfloat16(values[3])));
  } else {
    FB_EACH(part) store(halves + part * kLanes, narrow_float16(values[part]));
  }
}

FB_INLINE void load_batch(Codes from, int index, Ints (&codes)[kParts]) {
  const uint8_t* bytes = static_cast<uint8_t*>(from.data);
  if (from.bits == 32) {
    FB_EACH(part) codes[part] = load<Ints>(bytes + 4 * (index + part * kLanes));
  } else if (from.bits == 8) {
    FB_EACH(part) codes[part] = widen(load<Bytes>(bytes + index + part * kLanes));
  } else {
    FB_UNROLL
    for (int part = 0; part < kParts; part += 2) {
      const Ints pairs = widen(load<Bytes>(bytes + (index + part * kLanes) / 2));
      codes[part] = interleave<0>(pairs & 15, pairs >> 4);
      codes[part + 1] = interleave<kLanes / 2>(pairs & 15, pairs >> 4);
    }
  }
}

FB_INLINE void store_batch(Codes to, int index, const Ints (&codes)[kParts]) {
  uint8_t* bytes = static_cast<uint8_t*>(to.data);
  if (to.bits == 32) {
    FB_EACH(part) store(bytes + 4 * (index + part * kLanes), codes[part]);
  } else if (to.bits == 8) {
    store(bytes + index, join_bytes(codes));
  } else {
    // Each lane has four codes, one to a byte.
    const Ints fours = join_bytes(codes), twos = (fours | fours >> 4) & 0x00ff00ff;
    store(bytes + index / 2, to_halves((twos | twos >> 8) & 0xffff));
  }
}

// Squeezes eight codes of up to 8 bits, one to a byte, into the low `8 * bits` bits.
FB_INLINE Longs squeeze(Longs x, int bits) {
  x = (x & 0x00ff00ff00ff00ff) | (x & 0xff00ff00ff00ff00) >> (8 - bits);
  x = (x & 0x0000ffff0000ffff) | (x & 0xffff0000ffff0000) >> (16 - 2 * bits);
  return (x & 0x00000000ffffffff) | (x & 0xffffffff00000000) >> (32 - 4 * bits);
}

// Packs codes of fewer than 8 bits. It writes up to 8 - bits bytes past them.
FB_INLINE void store_odd_batch(uint8_t* stream, int bits, const Ints (&codes)[kParts]) {
  const Longs groups = squeeze(Longs(join_bytes(codes)), bits);
  FB_UNROLL
  for (int group = 0; group < kBatch / 8; ++group)
    store<uint64_t>(stream + group * bits, groups[group]);
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
