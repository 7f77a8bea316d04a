// Decodes, adds and encodes strips of 8-bit codes. Arithmetic bounds the speed, so a loop skips the
// steps that its strips do not need. Those branches always go the same way, and so cost little.
#include "quant/cpu/recode.h"

#include <type_traits>

#include "quant/cpu/batch.h"
#include "quant/cpu/prefetch.h"
#include "quant/encode_value.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// The loops take a group of vectors at a time, as many as leave room in the registers.
constexpr int kVectors = kLanes == 16 ? 2 * kParts : kParts, kWidth = kVectors * kLanes;
static_assert(kStripMultiple % kWidth == 0);
using Group = Floats[kVectors];

#define FB_EACH_VECTOR(v) FB_UNROLL for (int v = 0; v < kVectors; ++v)
#define FB_EACH_BATCH(v) FB_UNROLL for (int v = 0; v < kVectors; v += kParts)

template <int kElementBytes>
FB_INLINE void prefetch_group(const void* from, int64_t index) {
  FB_UNROLL
  for (int i = 0; i < kWidth * kElementBytes; i += 64)
    prefetch_past(from, index * kElementBytes + i);
}

// Compilers widen signed bytes poorly on x86.
FB_INLINE Ints widen_signed(Bytes x) {
#if defined(__AVX512F__)
  return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(x)));
#elif defined(__AVX2__)
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(x))));
#else
  return (widen(x) ^ 0x80) - 0x80;
#endif
}

// Gives the values of the codes of one vector.
template <bool kIsSigned>
FB_INLINE Floats integers_at(const uint8_t* codes) {
  if constexpr (!kIsSigned) return Lanes<Floats>::to_float(widen(load<Bytes>(codes)));
  return Lanes<Floats>::to_float(widen_signed(load<Bytes>(codes)));
}

// Both 8-bit floats fit in float16, but e4m3 has a smaller bias and a NaN of its own.
template <bool kIsE5m2>
FB_INLINE Floats floats_at(const uint8_t* codes) {
  const Halves top = to_halves(widen(load<Bytes>(codes))) << 8;
  if constexpr (kIsE5m2) return widen_float16(top);
  const Floats value = widen_float16((top & 0x8000) | (top >> 1 & 0x3f80)) * 256;
  return magnitude(value) > 448 ? not_a_number<Floats>() : value;
}

// GCC would load the vector again for each use, which costs Zen 5 a tenth of its speed.
FB_INLINE Floats load_once(const float* from) {
  Floats x = load<Floats>(from);
#if defined(__AVX512F__)
  asm("" : "+v"(x));
#endif
  return x;
}

// This is one group of a strip.
struct Place {
  const Strip& strip;
  int64_t entry = strip.first_entry;

  FB_INLINE void advance() {
    entry += kWidth;
    if (entry >= strip.cycle) entry -= strip.cycle;
  }

  FB_INLINE Floats entries(const float* table, int v) const {
    return strip.cycle ? load<Floats>(table + entry + v * kLanes) : splat<Floats>(*table);
  }

  // Calls visit(v, entries...) with the v's entries of each table.
  template <class Visit, class... Float>
  FB_INLINE void for_each(Visit visit, const Float*... tables) const {
    if (strip.cycle) {
      FB_EACH_VECTOR(v) visit(v, load_once(tables + entry + v * kLanes)...);
    } else {
      FB_EACH_VECTOR(v) visit(v, splat<Floats>(*tables)...);
    }
  }
};

template <bool kIsInteger>
FB_INLINE void load_unscaled(const Codec& element, const uint8_t* codes, Group& values) {
  if (kIsInteger || element.kind == Kind::kInteger) {
    if (element.is_signed) {
      FB_EACH_VECTOR(v) values[v] = integers_at<true>(codes + v * kLanes);
    } else {
      FB_EACH_VECTOR(v) values[v] = integers_at<false>(codes + v * kLanes);
    }
  } else if (element.mantissa == 2) {
    FB_EACH_VECTOR(v) values[v] = floats_at<true>(codes + v * kLanes);
  } else {
    FB_EACH_VECTOR(v) values[v] = floats_at<false>(codes + v * kLanes);
  }
}

// Decodes one group under any scales.
__attribute__((noinline)) void decode_carefully(Place at, int64_t i, Group& values) {
  const Strip& x = at.strip;
  load_unscaled<false>(*x.element, x.codes + i, values);
  for (int v = 0; v < kVectors; ++v) {
    const Affine<Floats> affine{at.entries(x.scales, v), at.entries(x.zeros, v)};
    values[v] = keep_finite(apply_scale(x.zero_point, values[v], affine), values[v], affine.scale,
                            largest_float(FloatType::kFloat32));
  }
}

template <bool kIsBounded>
FB_INLINE void decode_group(Place at, int64_t i, Group& values) {
  const Strip& x = at.strip;
  prefetch_group<1>(x.codes, i + kAhead);
  if (!kIsBounded && __builtin_expect(!x.are_moderate, false)) {
    // A call takes a copy, so that the group itself can stay in registers.
    Group copy;
    decode_carefully(at, i, copy);
    FB_EACH_VECTOR(v) values[v] = copy[v];
    return;
  }
  load_unscaled<kIsBounded>(*x.element, x.codes + i, values);
  if (x.zero_point != ZeroPoint::kNone) {
    at.for_each([&](int v, Floats zero) FB_LAMBDA { values[v] -= zero; }, x.zeros);
  }
  at.for_each([&](int v, Floats scale) FB_LAMBDA { values[v] *= scale; }, x.scales);
}

// Encodes one group of any values under any scales.
__attribute__((noinline)) void encode_carefully(Place at, int64_t i, const Group& values) {
  const Strip& y = at.strip;
  Ints codes[kVectors / kParts][kParts];
  for (int v = 0; v < kVectors; ++v) {
    codes[v / kParts][v % kParts] = encode_value(*y.element, *y.scaling, values[v],
                                                 {at.entries(y.scales, v), at.entries(y.zeros, v)});
  }
  FB_EACH_BATCH(v) store(y.codes + i + v * kLanes, join_bytes(codes[v / kParts]));
}

// With the nearest reciprocal, one correction gives the nearest quotient (Brisebarre, Muller and
// Raina, 2004). An underflow can spoil only a quotient that is too small to have a code.
template <bool kKeepsNegativeZero>
FB_INLINE Floats quotient(Floats x, Floats scale, [[maybe_unused]] Floats inverse) {
  if constexpr (!kIsTuned) return x / scale;
  using L = Lanes<Floats>;
  const Floats estimate = x * inverse;
  const Floats rest = kKeepsNegativeZero ? -L::fused_multiply_add(estimate, scale, -x)
                                         : L::fused_multiply_add(-estimate, scale, x);
  return L::fused_multiply_add(rest, inverse, estimate);
}

FB_INLINE bool are_finite(const Group& x) {
  Floats sum{};
  FB_EACH_BATCH(v) sum += (x[v] + x[v + 1]) + (x[v + 2] + x[v + 3]);
  return !Lanes<Floats>::any(sum - sum != Floats{});
}

// Rounds kParts vectors that fit an int32 to the nearest bytes. x86 clamps as it packs them.
FB_INLINE Ints nearest_bytes(const Floats* x, bool is_signed) {
#if defined(__AVX512F__)
  __m512i whole[kParts];
  FB_EACH(part) whole[part] = _mm512_maskz_cvtps_epi32(0xffff, x[part]);
  const __m512i low = _mm512_packs_epi32(whole[0], whole[1]);
  const __m512i high = _mm512_packs_epi32(whole[2], whole[3]);
  const Ints packed(is_signed ? Ints(_mm512_packs_epi16(low, high))
                              : Ints(_mm512_packus_epi16(low, high)));
  return shuffle<0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15>(packed, packed);
#elif defined(__AVX2__)
  const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
  const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
  const Ints packed(is_signed ? Ints(_mm256_packs_epi16(low, high))
                              : Ints(_mm256_packus_epi16(low, high)));
  return shuffle<0, 4, 1, 5, 2, 6, 3, 7>(packed, packed);
#else
  const Floats lowest = splat<Floats>(is_signed ? -128 : 0), highest = lowest + 255;
  Ints codes[kParts];
  FB_EACH(part) {
    codes[part] = 0xff & bits_of(clamp(x[part], lowest, highest) + integer::anchor<Floats>());
  }
  return join_bytes(codes);
#endif
}

enum class Sink { kFloats, kBoundedIntegers, kIntegers, kMinifloats };

// `element` is the result's, with all that is known of it as constants.
template <Sink kSink>
FB_INLINE void encode_group(const Pass& pass, const Codec& element, Place at, int64_t i,
                            Group& values) {
  constexpr bool kIsInteger = kSink != Sink::kMinifloats,
                 kIsBounded = kSink == Sink::kBoundedIntegers;
  using L = Lanes<Floats>;
  const Strip& y = at.strip;
  uint8_t* const codes = y.codes + i;
  prefetch_group<1>(codes, kAhead);
  if (kIsInteger && pass.has_floor) {
    FB_EACH_VECTOR(v) values[v] = L::at_least(values[v], splat<Floats>(pass.floor));
  }
  if (kIsInteger && pass.has_ceiling) {
    FB_EACH_VECTOR(v) values[v] = L::at_most(values[v], splat<Floats>(pass.ceiling));
  }
  Group t;
  at.for_each([&](int v, Floats scale, Floats inverse)
                  FB_LAMBDA { t[v] = quotient<!kIsInteger>(values[v], scale, inverse); },
              y.scales, y.inverses);
  if (!kIsBounded && __builtin_expect(!y.are_ordinary || !are_finite(t), false)) {
    Group copy;
    FB_EACH_VECTOR(v) copy[v] = values[v];
    return encode_carefully(at, i, copy);
  }
  if constexpr (kIsInteger) {
    if (y.zero_point != ZeroPoint::kNone) {
      if (y.zero_point == ZeroPoint::kAfterRounding) {
        FB_EACH_VECTOR(v) t[v] = integer::round(element, t[v], t[v]);
      }
      at.for_each([&](int v, Floats zero) FB_LAMBDA { t[v] += zero; }, y.zeros);
    }
    if (!kIsBounded) {
      const Floats lowest = splat<Floats>(element.lowest), highest = splat<Floats>(element.highest);
      FB_EACH_VECTOR(v) t[v] = clamp(t[v], lowest, highest);
    }
    FB_EACH_BATCH(v) store(codes + v * kLanes, nearest_bytes(t + v, element.is_signed));
  } else {
    FB_EACH_BATCH(v) {
      Ints wide[kParts];
      FB_EACH(part) wide[part] = 0xff & minifloat::encode_common(element, t[v + part]);
      store(codes + v * kLanes, join_bytes(wide));
    }
  }
}

template <int kTerms, Sink kSink>
void run_as(const Pass& shared) {
  constexpr bool kIsBounded = kSink == Sink::kBoundedIntegers;
  // A store could change anything that is not local. The interpreter's strips are too short to pay
  // for a copy.
  constexpr bool kIsShort = kTerms == 0 || (kTerms == 1 && kSink == Sink::kFloats);
  const std::conditional_t<kIsShort, const Pass&, Pass> pass = shared;
  Codec element{};
  if (kSink != Sink::kFloats) element = *pass.result.element;
  element.bits = 8, element.fraction = 0;
  element.rounding = Rounding::kNearestEven, element.overflow = Overflow::kSaturate;
  Place first{pass.terms[0]}, second{pass.terms[1]}, result{pass.result};
  for (int64_t i = 0, count = pass.count; i < count; i += kWidth) {
    Group values, others;
    if constexpr (kTerms == 0) {
      FB_EACH_VECTOR(v) values[v] = load<Floats>(pass.floats + i + v * kLanes);
    } else {
      decode_group<kIsBounded>(first, i, values);
      first.advance();
    }
    if constexpr (kTerms == 2) {
      decode_group<kIsBounded>(second, i, others);
      second.advance();
      FB_EACH_VECTOR(v) values[v] += others[v];
    }
    if constexpr (kSink == Sink::kFloats) {
      float* const floats = pass.floats;
      if (kTerms == 2) prefetch_group<4>(floats, i + kAhead / 4);
      FB_EACH_VECTOR(v) store(floats + i + v * kLanes, values[v]);
    } else {
      encode_group<kSink>(pass, element, result, i, values);
      result.advance();
    }
  }
}

template <Sink kSink>
FB_INLINE void run_into(const Pass& pass) {
  if (pass.term_count == 2) return run_as<2, kSink>(pass);
  if (pass.term_count == 1) return run_as<1, kSink>(pass);
  run_as<0, kSink>(pass);
}

void run_pass(const Pass& pass) {
  if (!pass.result.element) return run_into<Sink::kFloats>(pass);
  if (pass.is_bounded) return run_into<Sink::kBoundedIntegers>(pass);
  if (pass.result.element->kind == Kind::kInteger) return run_into<Sink::kIntegers>(pass);
  run_into<Sink::kMinifloats>(pass);
}

}  // namespace

const StripLoops kStripLoops{run_pass};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
