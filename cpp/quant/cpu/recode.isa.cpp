// Decodes and encodes strips of 8-bit codes. The general stages take three times as long, because
// they divide, and fetch no codes ahead.
#include "quant/cpu/recode.h"

#include "quant/cpu/batch.h"
#include "quant/encode_value.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// The codes are fetched this many bytes ahead.
constexpr int kAhead = 2048;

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

template <Floats (*kValuesAt)(const uint8_t*), bool kHasZeros>
void decode_by(const Strip& shared, float* values) {
  const Strip x = shared;
  for (int i = 0; i < x.count; i += kBatch) {
    prefetch_batch<1>(x.codes, i + kAhead);
    FB_EACH(part) {
      const int at = i + part * kLanes, entry = (i & x.mask) + part * kLanes;
      const Affine<Floats> affine{load<Floats>(x.scales + entry), load<Floats>(x.zeros + entry)};
      const ZeroPoint mode = kHasZeros ? ZeroPoint::kBeforeRounding : ZeroPoint::kNone;
      store(values + at, apply_scale(mode, kValuesAt(x.codes + at), affine));
    }
  }
  for (int i = 0; i < x.count && !x.are_moderate; i += kLanes) {
    store(values + i,
          keep_finite(load<Floats>(values + i), kValuesAt(x.codes + i),
                      load<Floats>(x.scales + (i & x.mask)), largest_float(FloatType::kFloat32)));
  }
}

void decode_strip(const Strip& x, float* values) {
  const Codec& element = *x.element;
  if (element.kind != Kind::kInteger) {
    return (element.mantissa == 2 ? decode_by<floats_at<true>, false>
                                  : decode_by<floats_at<false>, false>)(x, values);
  }
  if (x.scaling->zero_point == ZeroPoint::kNone) {
    return (element.is_signed ? decode_by<integers_at<true>, false>
                              : decode_by<integers_at<false>, false>)(x, values);
  }
  (element.is_signed ? decode_by<integers_at<true>, true>
                     : decode_by<integers_at<false>, true>)(x, values);
}

// Encodes one batch of any values under any scales.
__attribute__((noinline)) void encode_carefully(const Strip& x, int i, const float* values) {
  Ints codes[kParts];
  for (int part = 0; part < kParts; ++part) {
    const int entry = (i & x.mask) + part * kLanes;
    const Floats value = load<Floats>(values + i + part * kLanes);
    codes[part] = encode_value(*x.element, *x.scaling, value,
                               {load<Floats>(x.scales + entry), load<Floats>(x.zeros + entry)});
  }
  store(x.codes + i, join_bytes(codes));
}

// With the nearest reciprocal, one correction gives the nearest quotient (Brisebarre, Muller and
// Raina, 2004). An underflow can spoil only a quotient that is too small to have a code.
FB_INLINE Floats quotient(Floats x, Floats scale, [[maybe_unused]] Floats inverse) {
  if constexpr (!kIsTuned) return x / scale;
  const Floats estimate = x * inverse;
  const Floats excess = Lanes<Floats>::fused_multiply_add(estimate, scale, -x);
  return Lanes<Floats>::fused_multiply_add(-excess, inverse, estimate);
}

template <Kind kKind, ZeroPoint kMode>
void encode_by(const Strip& shared, const float* values) {
  const Strip x = shared;
  Codec element = *x.element;
  element.kind = kKind, element.bits = 8, element.fraction = 0;
  element.rounding = Rounding::kNearestEven, element.overflow = Overflow::kSaturate;
  uint64_t refused = 0;
  for (int i = 0; i < x.count; i += kBatch) {
    prefetch_batch<1>(x.codes, i + kAhead);
    Floats t[kParts];
    Ints codes[kParts];
    FB_EACH(part) {
      const int entry = (i & x.mask) + part * kLanes;
      t[part] = quotient(load<Floats>(values + i + part * kLanes), load<Floats>(x.scales + entry),
                         load<Floats>(x.inverses + entry));
      const Floats y =
          add_zero_point(element, kMode, t[part], load<Floats>(x.zeros + entry), t[part]);
      codes[part] = 0xff & (kKind == Kind::kInteger ? encode_number(element, y, y)
                                                    : minifloat::encode_common(element, y));
    }
    store(x.codes + i, join_bytes(codes));
    const Floats sum = (t[0] + t[1]) + (t[2] + t[3]);
    if (__builtin_expect(Lanes<Floats>::any(sum - sum != Floats{}), false)) {
      refused |= uint64_t{1} << i / kBatch;
    }
  }
  // These batches have values that are not finite. A call in the loop would cost it its registers.
  for (; refused; refused &= refused - 1) {
    encode_carefully(shared, __builtin_ctzll(refused) * kBatch, values);
  }
}

void encode_strip(const Strip& x, const float* values) {
  static_assert(kStrip / kBatch <= 64, "a word has a bit for each batch");
  const ZeroPoint mode = x.scaling->zero_point;
  if (!x.are_ordinary) {
    for (int i = 0; i < x.count; i += kBatch) encode_carefully(x, i, values);
  } else if (x.element->kind != Kind::kInteger) {
    encode_by<Kind::kMinifloat, ZeroPoint::kNone>(x, values);
  } else if (mode == ZeroPoint::kNone) {
    encode_by<Kind::kInteger, ZeroPoint::kNone>(x, values);
  } else if (mode == ZeroPoint::kBeforeRounding) {
    encode_by<Kind::kInteger, ZeroPoint::kBeforeRounding>(x, values);
  } else {
    encode_by<Kind::kInteger, ZeroPoint::kAfterRounding>(x, values);
  }
}

#if defined(__AVX512F__)
// Four registers hold the table as pairs of entries, since only words can be permuted so widely.
void look_up(const uint8_t* table, const uint8_t* codes, int64_t count, uint8_t* results) {
  typedef uint16_t Pairs __attribute__((vector_size(64)));
  __m512i parts[4];
  for (int i = 0; i < 4; ++i) parts[i] = load<__m512i>(table + 64 * i);
  const auto entries_of = [&](Pairs x) FB_LAMBDA {
    const Pairs low = Pairs(_mm512_permutex2var_epi16(parts[0], __m512i(x >> 1), parts[1]));
    const Pairs high = Pairs(_mm512_permutex2var_epi16(parts[2], __m512i(x >> 1), parts[3]));
    return ((x & 0x80) != 0 ? high : low) >> (x << 3 & 8);
  };
  int64_t i = 0;
  for (; i + 64 <= count; i += 64) {
    prefetch_batch<1>(codes, i + kAhead);
    prefetch_batch<1>(results, i + kAhead);
    const Pairs x = load<Pairs>(codes + i);
    store(results + i, (entries_of(x) & 0xff) | entries_of(x >> 8) << 8);
  }
  for (; i < count; ++i) results[i] = table[codes[i]];
}
#else
constexpr decltype(StripLoops::look_up) look_up = nullptr;
#endif

}  // namespace

const StripLoops kStripLoops{decode_strip, encode_strip, look_up};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
