// This is a fast path for quantizing finite values under an ordinary scale to the commonest
// formats, which saturate, and round to nearest even or as NVFP4's gradients do. It takes a third
// to two thirds of the instructions of convert_span. That matters after a prologue, where
// arithmetic and not memory bounds a kernel.
#pragma once

#include "quant/cuda/convert.cuh"
#include "quant/cuda/prologue_arguments.h"

namespace fewbits::quant::cuda {

// Each of these encodes x times `factor`, which is a power of two.

// This is the GPU's own conversion, which chips have from sm_89 on.
template <Encoder kEncoder, int kLength>
FB_INLINE Words<kLength> encode_float8(const float (&x)[kLength], float factor) {
  Words<kLength> codes;
  FB_UNROLL
  for (int i = 0; i < kLength; i += 4) {
    uint16_t pairs[2];
    FB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float low = x[i + 2 * half] * factor, high = x[i + 2 * half + 1] * factor;
      pairs[half] = float8_pair<kEncoder == Encoder::kE4m3>(low, high);
    }
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes.words[i / 4]) : "h"(pairs[0]), "h"(pairs[1]));
  }
  return codes;
}

// Before rounding, the code of a magnitude s is min(2 s, s + 2, s / 2 + 4, 7). Adding 2^23 rounds
// each of those lines, so most of the work goes to the multipliers.
template <int kLength>
FB_INLINE Words<kLength / 2> encode_e2m1(const float (&x)[kLength], float factor) {
  constexpr float kAnchor = 0x1p23f;
  Words<kLength / 2> codes;
  FB_UNROLL
  for (int word = 0; word < kLength / 8; ++word) {
    uint32_t sizes = 0, signs = 0;
    FB_UNROLL
    for (int i = 7; i >= 0; --i) {
      const float size = magnitude(x[8 * word + i]);
      const float from_two_to_six = __saturatef(fmaf(size, factor * 0.25f, -0.5f));
      const int32_t steep = bits_of(fmaf(size, factor * 2, kAnchor));
      const int32_t middle = bits_of(fmaf(size, factor, kAnchor + 2));
      const int32_t flat = bits_of(fmaf(from_two_to_six, 2, kAnchor + 5));
      sizes = sizes * 16 + lesser(lesser(steep, middle), flat);
      signs = __funnelshift_l(bits_of(x[8 * word + i]), signs, 4);
    }
    sizes -= uint32_t(bits_of(kAnchor)) * 0x11111111u;
    codes.words[word] = sizes | (signs & 0x88888888u);
  }
  return codes;
}

// This adds each element's first random bits to the same lines, and cuts the sum off at 2^-16.
// Returns false if a sum lies so near the next code that the second bits might carry into it.
template <int kLength>
FB_INLINE bool encode_e2m1_stochastically(const float (&x)[kLength], float factor,
                                          const Words<2 * kLength>& random, int random_bits,
                                          Words<kLength / 2>& codes) {
  uint32_t highest_fraction = 0;
  FB_UNROLL
  for (int i = kLength - 1; i >= 0; --i) {
    const float lifted = lifted_bits<float>(random, i, random_bits);
    const float size = fminf(magnitude(x[i] * factor), 6);
    const auto line = [&](float slope, int start) {
      return bits_of(__fmaf_rz(size, slope, lifted)) + (start << 16);
    };
    const uint32_t sum = lesser(lesser(line(2, 0), line(1, 2)), line(0.5f, 4));
    highest_fraction = greater(highest_fraction, sum << 16);
    const uint32_t code_on_top = sum << 12 | (bits_of(x[i]) & 0x80000000u);
    codes.words[i / 8] = __funnelshift_l(code_on_top, codes.words[i / 8], 4);
  }
  return highest_fraction != 0xffff0000u;
}

// The products must be under 2^22, or without kClamps in the format's range. It clamps after
// rounding, which takes Hopper one instruction.
template <int kBits, bool kClamps, int kLength>
FB_INLINE Words<kLength * kBits / 8> encode_integers(const Codec& element,
                                                     const float (&x)[kLength], float factor) {
  const int32_t lowest = element.lowest, steps = element.highest - element.lowest;
  const float anchor = integer::anchor<float>();
  // Each digit exceeds its value by this much, which a word loses for all its digits at once.
  const int32_t offset = kClamps ? -lowest : bits_of(anchor);
  Words<kLength * kBits / 8> codes;
  FB_UNROLL
  for (int i = 0; i < kLength; ++i) {
    int32_t digit = bits_of(fmaf(x[i], factor, anchor));
    if constexpr (kClamps) {
      digit -= bits_of(anchor) + lowest;
#if __CUDA_ARCH__ >= 900
      asm("min.s32.relu %0, %0, %1;" : "+r"(digit) : "r"(steps));
#else
      digit = greater(lesser(digit, steps), 0);
#endif
    }
    codes.insert(i, kBits, digit);
  }
  // Adding half the range makes every digit positive, and flips only a code's sign bit.
  const uint32_t ones = 0xffffffffu / ((1 << kBits) - 1), half = element.is_signed << (kBits - 1);
  FB_UNROLL
  for (uint32_t& word : codes.words) word = (word + (half - offset) * ones) ^ (half * ones);
  return codes;
}

// Quantizes a whole, aligned span whose magnitudes are at most `largest`. Returns false, and does
// nothing, unless the fast path serves it. If there is a `kept`, it gets the codes in place of
// memory.
template <class Config, class Input>
FB_INLINE bool quantize_quickly(const Operands& operands, Place place, const Input& x,
                                float largest, float scale,
                                CodesOf<Config, Input>* kept = nullptr) {
  constexpr Encoder kEncoder = Config::kEncoder;
  constexpr bool kIsFloat8 = kEncoder == Encoder::kE4m3 || kEncoder == Encoder::kE5m2;
  if constexpr (kEncoder == Encoder::kGeneral || (kIsFloat8 && __CUDA_ARCH__ < 890)) {
    return false;
  } else {
    constexpr bool kClamps = kEncoder == Encoder::kInteger;
    const float reach = kClamps ? 0x1p21f : float(Config::element().highest) + 0.25f;
    const bool is_small =
        !(kClamps || kEncoder == Encoder::kIntegerInRange) || largest < scale * reach;
    const bool suits = SharedDivisor::suits(scale, largest, kEncoder != Encoder::kStochasticE2m1);
    if (__builtin_expect(!(suits && is_small), false)) return false;
    const Scaling scaling = Config::scaling();
    const bool divides = scaling.is_scaled && (!is_power_of_two(scaling) || scaling.has_global);
    const float factor = divides ? 1 : two_over(scale) * 0.5f;
    const SharedDivisor divisor(scale);
    float t[Input::kElements];
    FB_UNROLL
    for (int i = 0; i < Input::kElements; ++i) t[i] = divides ? divisor.quotient(x[i]) : x[i];
    CodesOf<Config, Input> codes;
    if constexpr (kIsFloat8) {
      codes = encode_float8<kEncoder>(t, factor);
    } else if constexpr (kEncoder == Encoder::kE2m1) {
      codes = encode_e2m1(t, factor);
    } else if constexpr (kEncoder == Encoder::kStochasticE2m1) {
      const auto random =
          draw_bits<Config, Input::kElements>(operands, place.element, Draw::kFirst);
      const int random_bits = Config::element().random_bits;
      if (!encode_e2m1_stochastically(t, factor, random, random_bits, codes)) return false;
    } else {
      codes = encode_integers<Config::kBits, kClamps>(Config::element(), t, factor);
    }
    if (kept) {
      *kept = codes;
    } else {
      codes.store(operands.codes + place.code_byte);
    }
    return true;
  }
}

}  // namespace fewbits::quant::cuda
