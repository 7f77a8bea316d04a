// This is the fast path of encoding, whose loops have no branches. It takes derived scales over
// runs of 16 or more, and 4- or 8-bit codes that are rounded to nearest even. Its speed is set by
// the length of each batch's chain of operations. Only stages.isa.cpp includes it.
#pragma once

#include "quant/cpu/batch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

// A rounder's code() may leave anything above kCodeBits. Where those are not all of the bits, it is
// given magnitudes, and the top bit is the input's sign.
template <int kBits>
struct MinifloatRounder {
  static constexpr int kCodeBits = kBits - 1;
  static constexpr bool kHasZeroPoint = false;
  Codec codec;

  FB_INLINE Ints code(Floats size, Floats) const {
    return minifloat::encode_common_size(codec, size);
  }
};

// The ends lie on the grid, so clamping may come first. One addition then rounds, and leaves the
// code in the low bits.
template <int kBits, bool kIsAffine>
struct IntegerRounder {
  static constexpr int kCodeBits = kBits;
  static constexpr bool kHasZeroPoint = kIsAffine;
  Floats lowest, highest, anchor;

  FB_INLINE explicit IntegerRounder(const Codec& codec)
      : lowest(splat<Floats>(codec.lowest)),
        highest(splat<Floats>(codec.highest)),
        anchor(integer::anchor<Floats>() * power_of_two<Floats>(-codec.fraction)) {}

  FB_INLINE Ints code(Floats t, Floats zero_point) const {
    if (kHasZeroPoint) t += zero_point;
    return bits_of(clamp(t, lowest, highest) + anchor);
  }
};

template <FloatType kType, int kBits, class Rounder, bool kHasReciprocals>
struct FastEncoder {
  // A lane holds two bfloat16. Taking the even and the odd elements as two vectors needs no
  // shuffle, and leaves neighbouring codes in one lane.
  static constexpr bool kIsPaired = kType == FloatType::kBfloat16;
  static constexpr bool kSplitsSign = Rounder::kCodeBits < kBits;
  static constexpr int32_t kCodeMask = (1 << Rounder::kCodeBits) - 1;

  const Rounder rounder;
  const Factors factors;
  void* const x;
  uint8_t* const stream;
  const bool past_cache;

  // Returns the scales or zero points of a part's lanes.
  static FB_INLINE Floats entries_of(const float* entries, size_t i, int part) {
    entries += i / kCoarse;
#if defined(__AVX512F__)
    // A vector of pairs spans two entries.
    if (kIsPaired) {
      const float* two = entries + part / 2 * 2;
      return _mm512_mask_broadcastss_ps(splat<Floats>(two[0]), 0xff00, _mm_load_ss(two + 1));
    }
#endif
    return splat<Floats>(entries[part * kLanes / kCoarse]);
  }

  // The elements' signs are taken from these bits.
  FB_INLINE Ints words(size_t i, int part) const {
    if (!kIsPaired) return Ints(load_vector({x, kType}, i + part * kLanes));
    return load<Ints>(static_cast<uint16_t*>(x) + i + part / 2 * 2 * kLanes);
  }

  FB_INLINE void divide(size_t i, Floats (&quotients)[kParts]) const {
    FB_EACH(part) {
      Ints bits = words(i, part);
      if (kSplitsSign) bits &= kIsPaired ? 0x7fff7fff : 0x7fffffff;
      const Floats value = Floats(!kIsPaired ? bits : part % 2 ? bits & ~0xffff : bits << 16);
      const Floats scale = entries_of(factors.scales, i, part);
      quotients[part] = kHasReciprocals ? value * scale : value / scale;
    }
  }

  FB_INLINE void encode(size_t i, const Floats (&quotients)[kParts]) const {
    Ints codes[kParts];
    FB_EACH(part) {
      const Floats zero = Rounder::kHasZeroPoint ? entries_of(factors.zeros, i, part) : Floats{};
      codes[part] = rounder.code(quotients[part], zero) & kCodeMask;
    }
    if constexpr (!kIsPaired) {
      if (kSplitsSign) FB_EACH(part) codes[part] |= (words(i, part) >> 31) & (kCodeMask + 1);
      store_batch({stream + i * kBits / 8, kBits}, 0, codes);
    } else {
      Ints pairs[2];
      FB_UNROLL
      for (int half = 0; half < 2; ++half) {
        pairs[half] = codes[2 * half] | codes[2 * half + 1] << kBits;
        if (!kSplitsSign) continue;
        // Both signs are spread over their 16 bits, and then moved beside each other.
        const Ints signs = Ints(Shorts(words(i, 2 * half)) >> 15) >> (16 - kBits);
        pairs[half] |= signs & (kCodeMask + 1) * (1 + (1 << kBits));
      }
      if constexpr (kBits == 8) {
        store_codes(stream + i, join_halves(pairs[0], pairs[1]), past_cache);
      } else {
        const Ints bytes = join_bytes({pairs[0], pairs[1], pairs[0], pairs[1]});
        store_codes(stream + i / 2, load<Halves>(&bytes), past_cache);
      }
    }
  }

  // Each batch is divided while the one before it is encoded.
  FB_INLINE void run(size_t count) const {
    Floats quotients[kParts], next[kParts];
    divide(0, quotients);
    for (size_t i = kBatch; i < count; i += kBatch) {
      prefetch_batch({x, kType}, factors.lookahead, i);
      divide(i, next);
      encode(i - kBatch, quotients);
      FB_EACH(part) quotients[part] = next[part];
    }
    prefetch_batch({x, kType}, factors.lookahead, 0);
    encode(count - kBatch, quotients);
  }
};

template <FloatType kType, int kBits, bool kHasReciprocals = false, class Rounder>
FB_INLINE void encode_with(Rounder rounder, const Factors& factors, void* x, int count, Codes to) {
  FastEncoder<kType, kBits, Rounder, kHasReciprocals>{
      rounder, factors, x, static_cast<uint8_t*>(to.data), bypasses_cache(to)}
      .run(count);
}

template <FloatType kType, int kBits>
static void encode_fast(const Codec& codec, Factors factors, void* x, int count, Codes to) {
  if (codec.kind == Kind::kInteger && factors.zero_point == ZeroPoint::kNone) {
    encode_with<kType, kBits>(IntegerRounder<kBits, false>(codec), factors, x, count, to);
  } else if (codec.kind == Kind::kInteger) {
    encode_with<kType, kBits>(IntegerRounder<kBits, true>(codec), factors, x, count, to);
  } else if (!factors.are_powers_of_two) {
    encode_with<kType, kBits>(MinifloatRounder<kBits>{codec}, factors, x, count, to);
  } else {
    // Their reciprocals are exact, so a product has the quotient's bits.
    float reciprocals[kChunk / kCoarse];
    for (int i = 0; i < count / kCoarse; i += kLanes) {
      store(reciprocals + i, 1 / load<Floats>(factors.scales + i));
    }
    factors.scales = reciprocals;
    encode_with<kType, kBits, true>(MinifloatRounder<kBits>{codec}, factors, x, count, to);
  }
}

template <FloatType kType>
FB_INLINE auto fast_loop(int bits) {
  return bits == 4 ? encode_fast<kType, 4> : encode_fast<kType, 8>;
}

// Returns whether the fast path took the call.
template <bool kIsOn = kIsTuned>
static bool try_fast_path(const Codec& codec, const Factors& factors, Values x, int count,
                          Codes to) {
  if constexpr (kIsOn) {
    const bool is_integer = codec.kind == Kind::kInteger && codec.fraction >= -64 &&
                            codec.fraction <= 64 && codec.overflow == Overflow::kSaturate &&
                            factors.zero_point != ZeroPoint::kAfterRounding;
    if (!(is_integer || minifloat::is_common(codec)) || codec.rounding != Rounding::kNearestEven ||
        !factors.is_ordinary || !factors.is_coarse || to.bits > 8) {
      return false;
    }
    const auto loop = x.type == FloatType::kBfloat16  ? fast_loop<FloatType::kBfloat16>(to.bits)
                      : x.type == FloatType::kFloat16 ? fast_loop<FloatType::kFloat16>(to.bits)
                                                      : fast_loop<FloatType::kFloat32>(to.bits);
    loop(codec, factors, x.data, count, to);
  }
  return kIsOn;
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
