// The stages that round, encode and decode, and this instruction set's table of all the stages.
#include "quant/cpu/moves.h"
#include "quant/cpu/scales.h"

#define FB_LAMBDA __attribute__((always_inline))

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// Calls loop(codec) with the fields that most codecs share turned into constants, so that the
// common loops have no branches left in them. The rest take one loop that tests everything.
template <class Loop>
FB_INLINE void with_constant_kind(Codec codec, Loop loop) {
  const bool is_ordinary_float = codec.has_negative_zero && codec.bits <= 16 &&
                                 codec.has_subnormals && codec.has_zero && codec.mantissa > 0 &&
                                 codec.mantissa < 11 && codec.min_exponent > -126 &&
                                 codec.max_exponent < 100;
  if (codec.kind == Kind::kMinifloat && is_ordinary_float) {
    codec.kind = Kind::kMinifloat;
    codec.is_signed = codec.has_negative_zero = codec.has_subnormals = codec.has_zero = true;
    loop(codec);
  } else if (codec.kind == Kind::kInteger && codec.bits <= 16) {
    codec.kind = Kind::kInteger;
    loop(codec);
  } else if (codec.kind == Kind::kHiFloat8) {
    codec.kind = Kind::kHiFloat8;
    codec.has_negative_zero = false;
    loop(codec);
  } else {
    loop(codec);
  }
}

template <class Loop>
FB_INLINE void with_constant_rounding(Codec codec, Loop loop) {
  const auto saturating = [&](Rounding rounding) FB_LAMBDA {
    codec.rounding = rounding;
    codec.overflow = Overflow::kSaturate;
    with_constant_kind(codec, loop);
  };
  if (codec.overflow == Overflow::kSaturate) {
    if (codec.rounding == Rounding::kNearestEven) return saturating(Rounding::kNearestEven);
    if (codec.rounding == Rounding::kNearestAway) return saturating(Rounding::kNearestAway);
    if (codec.rounding == Rounding::kStochastic) return saturating(Rounding::kStochastic);
  }
  with_constant_kind(codec, loop);
}

FB_INLINE Affine<Floats> affine_at(const Factors& factors, int i) {
  return {factors.scales ? load<Floats>(factors.scales + i) : Floats{},
          factors.zero_point != ZeroPoint::kNone ? load<Floats>(factors.zeros + i) : Floats{}};
}

FB_INLINE Floats threshold_at(const Codec& codec, const Factors& factors, int i) {
  return codec.rounding == Rounding::kStochastic ? load<Floats>(factors.thresholds + i) : Floats{};
}

void round_elements(const Codec& element, const Factors& shared, const float* x, int count,
                    float* y, int32_t* clamped) {
  const Factors factors = shared;
  with_constant_rounding(element, [=](const Codec& codec) FB_LAMBDA {
    for (int i = 0; i < count; i += kLanes) {
      const Affine<Floats> affine = affine_at(factors, i);
      const Floats threshold = threshold_at(codec, factors, i);
      Floats t = load<Floats>(x + i);
      if (factors.scales) {
        t = add_zero_point(codec, factors.zero_point, divide(t, affine.scale), affine.zero,
                           threshold);
      }
      if (clamped)
        store(clamped + i, is_out_of_range(codec, round_to_grid(codec, t, threshold)) & 1);
      const Floats value = round_to_format(codec, t, threshold);
      store(y + i, factors.scales ? apply_scale(factors.zero_point, value, affine) : value);
    }
  });
}

void encode_elements(const Codec& element, const Factors& shared, const float* x, int count,
                     int32_t* codes) {
  const Factors factors = shared;
  with_constant_rounding(element, [=](const Codec& codec) FB_LAMBDA {
    for (int i = 0; i < count; i += kLanes) {
      const Affine<Floats> affine = affine_at(factors, i);
      Floats t = load<Floats>(x + i);
      if (factors.scales) t = divide(t, affine.scale);
      const Ints code = encode_quotient(codec, factors.zero_point, factors.is_derived, t,
                                        affine.zero, threshold_at(codec, factors, i));
      store(codes + i, affine.scale == affine.scale ? code : Ints{});
    }
  });
}

void decode_elements(const Codec& element, const Factors& shared, const int32_t* codes, int count,
                     float* y) {
  const Factors factors = shared;
  with_constant_kind(element, [=](const Codec& codec) FB_LAMBDA {
    for (int i = 0; i < count; i += kLanes) {
      const Floats value = decode<Floats>(codec, load<Ints>(codes + i));
      store(y + i,
            factors.scales ? apply_scale(factors.zero_point, value, affine_at(factors, i)) : value);
    }
  });
}

}  // namespace

extern const Stages kStages{widen_floats,    narrow_floats,  pack_codes,      unpack_codes,
                            draw_thresholds, measure_runs,   choose_scales,   scale_values,
                            repeat_values,   round_elements, encode_elements, decode_elements};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
