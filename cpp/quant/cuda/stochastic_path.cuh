// These are fast paths for stochastic rounding to 8-bit formats and to bfloat16. They add the
// random bits to a float's own bits, and let the carry round. That gives the bits of convert_span
// in about a third of its instructions, which matters where one kernel rounds several tensors.
#pragma once

#include "quant/cuda/convert.cuh"

namespace fewbits::quant::cuda {

FB_INLINE bool has_first_bits(const Codec& element) {
  return element.rounding == Rounding::kStochastic && element.random_bits >= 16;
}

FB_INLINE bool carries_into_bytes(const Codec& element) {
  const bool is_integer = element.kind == Kind::kInteger && element.fraction == 0;
  const bool is_float = minifloat::is_common(element) && element.min_exponent <= 0;
  return has_first_bits(element) && element.bits == 8 && (is_integer || is_float);
}

FB_INLINE bool carries_into_bfloat16(const Codec& element) {
  return has_first_bits(element) && minifloat::is_like_ieee(element) && element.is_signed &&
         element.bits == 16 && minifloat::shares_exponents<float>(element) &&
         element.mantissa == 7 && element.highest == largest_float(FloatType::kBfloat16);
}

FB_INLINE uint32_t top_bytes(const uint32_t* four) {
  return __byte_perm(__byte_perm(four[0], four[1], 0x0073), __byte_perm(four[2], four[3], 0x0073),
                     0x5410);
}

// Quantizes a whole, aligned span whose magnitudes are at most `largest`. With kIsPositive, no
// element may be negative.
//
// A power of two moves the format's subnormals onto float32's, and an integer counts as a
// subnormal. A float's bits are then its code, followed by its fraction of a step:
//
//   | code: 8 bits | the first random bits are added here: 16 bits | 8 bits |
template <class Config, bool kIsPositive, int kLength>
FB_INLINE void carry_into_bytes(const Operands& operands, Place place,
                                const EvaluatedSpan<kLength>& x, float largest, float scale) {
  const Codec element = Config::element();
  const bool is_integer = element.kind == Kind::kInteger;
  const int shift = is_integer ? 8 : element.mantissa + 1;
  const float factor = is_integer ? 0x1p-133f : power_of_two<float>(-126 - element.min_exponent);
  const float inverse = 1 / scale;
  const auto random = draw_bits<Config, kLength>(operands, place.element, Draw::kFirst);
  uint32_t sums[kLength];
  FB_UNROLL
  for (int i = 0; i < kLength; ++i) {
    const uint32_t first = __byte_perm(random.words[i / 2], 0, i % 2 ? 0x4324 : 0x4104);
    sums[i] = (uint32_t(bits_of(x[i] * inverse * factor)) << shift) + first;
  }
  Words<kLength> codes;
  FB_UNROLL
  for (int i = 0; i < kLength; i += 4) {
    const uint32_t sizes = top_bytes(sums + i);
    const uint32_t signs = kIsPositive ? 0 : top_bytes(x.words + i) & 0x80808080u;
    const uint32_t ones = signs >> 7;
    // Each negative byte is complemented in seven bits, so that no carry leaves it.
    codes.words[i / 4] = is_integer ? ((sizes ^ (signs - ones)) + ones) ^ signs : sizes | signs;
  }
  codes.store(operands.codes + place.code_byte);

  // A product with the reciprocal lies within four units in the last place of the true quotient,
  // clamped. Under 128, an integer's has a bit to spare. That error and the later random bits
  // matter only near a carry, as they do for one span in thousands.
  const uint32_t error = (is_integer && element.highest < 128 ? 2 : 4) << shift, later = 256;
  const auto distance = [&](int i) { return (sums[i] + later + error) << 8; };
  const uint32_t near = (later + 2 * error) << 8;
  const float highest = kIsPositive ? element.highest : lesser(element.highest, -element.lowest);
  const float reach = scale <= 0x1p100f ? highest * (1 + 0x1p-23f) : -1;
  uint32_t nearest = ~0u;
  FB_UNROLL
  for (int i = 0; i < kLength; ++i) nearest = lesser(nearest, distance(i));
  if (__builtin_expect(nearest > near && largest * inverse <= reach, true)) return;
  uint32_t doubtful = 0;
  FB_UNROLL
  for (int i = 0; i < kLength; ++i) {
    doubtful |= uint32_t{distance(i) <= near || !(magnitude(x[i]) * inverse <= reach)} << i;
  }
  FB_NO_UNROLL
  for (; doubtful != 0; doubtful &= doubtful - 1) {
    const int i = __ffs(doubtful) - 1;
    const float value = element_at<Config, kLength>(operands, place, x, i);
    const float threshold = threshold_at<float>(operands.seed, operands.offset + place.element + i,
                                                element.random_bits);
    const uint32_t code = restore_infinity_code<float>(
        element, Config::scaling().infinities,
        encode_quotient<float>(element, ZeroPoint::kNone, Config::kIsDerived, divide(value, scale),
                               0, threshold),
        value);
    operands.codes[place.code_byte + i] = scale == scale ? code : 0;
  }
}

// Rounds a whole, aligned span to bfloat16. A fraction has 16 bits, so the first ones decide.
template <class Config, int kLength>
FB_INLINE void carry_into_bfloat16(const Operands& operands, Place place,
                                   const EvaluatedSpan<kLength>& x, void* tensor) {
  // A sum bounds the magnitudes as a maximum would, but on a pipe that has time to spare.
  float bound = 0;
  FB_UNROLL
  for (int i = 0; i < kLength; ++i) bound += magnitude(x[i]);
  if (__builtin_expect(!(bound <= largest_float(FloatType::kBfloat16)), false)) {
    const auto unscaled = [](uint64_t) { return Affine<float>{1, 0}; };
    return convert_exactly<Config, float, kLength>(operands, place, x, unscaled);
  }
  const auto random = draw_bits<Config, kLength>(operands, place.element, Draw::kFirst);
  Span<FloatType::kBfloat16, kLength> y;
  FB_UNROLL
  for (int i = 0; i < kLength; i += 2) {
    y.words[i / 2] = __byte_perm(x.words[i] + random.field(i, 16),
                                 x.words[i + 1] + random.field(i + 1, 16), 0x7632);
  }
  y.write(tensor, place.element, true, kLength);
}

}  // namespace fewbits::quant::cuda
