// The stages that round, encode and decode, and this instruction set's table of all the stages.
#include "quant/cpu/measure.h"
#include "quant/cpu/microscaled.h"
#include "quant/cpu/moves.h"
#include "quant/cpu/scales.h"
#include "quant/cpu/usual.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// Calls loop(codec) with the fields that most codecs share turned into constants, so that the
// common loops have no branches on the format left in them. The rest take loops that test it all.
template <bool kRounds, class Loop>
FB_INLINE void with_constants(Codec codec, Loop loop) {
  const auto ran = [&](Kind kind, Rounding rounding) FB_LAMBDA {
    if (codec.kind != kind || (kRounds && codec.rounding != rounding)) return false;
    Codec constant = codec;
    constant.kind = kind;
    constant.rounding = rounding;
    if (kind != Kind::kHiFloat8) constant.overflow = Overflow::kSaturate;
    constant.has_negative_zero = kind == Kind::kMinifloat;
    constant.has_subnormals = constant.has_zero = true;
    loop(constant);
    return true;
  };
  const auto ran_kind = [&](Kind kind, Rounding own) FB_LAMBDA {
    return ran(kind, own) || (kRounds && ran(kind, Rounding::kStochastic));
  };
  if constexpr (kIsTuned) {
    if (minifloat::is_common(codec) &&
        (ran_kind(Kind::kMinifloat, Rounding::kNearestEven) ||
         (kRounds && ran(Kind::kMinifloat, Rounding::kNearestAway)))) {
      return;
    }
    const bool is_small = codec.overflow == Overflow::kSaturate && codec.bits <= 16;
    if (is_small && ran_kind(Kind::kInteger, Rounding::kNearestEven)) return;
    if (kRounds && is_small && ran(Kind::kInteger, Rounding::kNearestAway)) return;
    if (ran_kind(Kind::kHiFloat8, Rounding::kNearestAway)) return;
  }
  loop(codec);
}

FB_INLINE void load_factor(const float* factors, bool is_coarse, int i, Floats (&values)[kParts]) {
  if (is_coarse) {
    FB_EACH(part) values[part] = splat<Floats>(factors[unsigned(i + part * kLanes) / kCoarse]);
  } else {
    FB_EACH(part) values[part] = load<Floats>(factors + i + part * kLanes);
  }
}

// The quotients of a batch with their zero points added, and what goes with them.
struct Quotients {
  Floats t[kParts], scale[kParts], zero[kParts], threshold[kParts];

  FB_INLINE Quotients(const Codec& codec, const Factors& factors, Values x, int i, bool drops_nan) {
    // One by one: `= {}` becomes a `rep stos`, which takes longer than all the rest.
    FB_EACH(part) scale[part] = zero[part] = threshold[part] = Floats{};
    load_batch(x, i, t);
    prefetch_batch(x, factors.lookahead, i);
    if (codec.rounding == Rounding::kStochastic)
      load_factor(factors.thresholds, false, i, threshold);
    if (!factors.scales) return;
    load_factor(factors.scales, factors.is_coarse, i, scale);
    if (factors.is_ordinary) {
      FB_EACH(part) t[part] /= scale[part];
    } else {
      FB_EACH(part) t[part] = divide(t[part], scale[part]);
    }
    if (codec.kind != Kind::kInteger || factors.zero_point == ZeroPoint::kNone) return;
    load_factor(factors.zeros, factors.is_coarse, i, zero);
    if (drops_nan) FB_EACH(part) t[part] = t[part] != t[part] ? Floats{} : t[part];
    FB_EACH(part)
    t[part] = add_zero_point(codec, factors.zero_point, t[part], zero[part], threshold[part]);
  }
};

FB_INLINE void rescale(const Codec& codec, const Factors& factors, const Floats (&scale)[kParts],
                       const Floats (&zero)[kParts], Floats (&values)[kParts]) {
  const ZeroPoint mode =
      codec.kind == Kind::kInteger ? ZeroPoint::kBeforeRounding : ZeroPoint::kNone;
  if (factors.scales)
    FB_EACH(part) values[part] = apply_scale<Floats>(mode, values[part], {scale[part], zero[part]});
}

void round_elements(const Codec& element, const Factors& shared, Values x, int count, Values y,
                    uint8_t* clamped) {
  const Factors factors = shared;
  with_constants<true>(element, [=](const Codec& codec) FB_LAMBDA {
    for (int i = 0; i < count; i += kBatch) {
      Quotients q(codec, factors, x, i, false);
      prefetch_batch(y, i + kStoreLookahead);
      if (clamped) {
        Ints flags[kParts];
        FB_EACH(part)
        flags[part] =
            is_out_of_range(codec, round_to_grid(codec, q.t[part], q.threshold[part])) & 1;
        store(clamped + i, join_bytes(flags));
      }
      FB_EACH(part) q.t[part] = round_to_format(codec, q.t[part], q.threshold[part]);
      if (factors.infinities != Infinities::kOverflow) {
        Floats input[kParts];
        load_batch(x, i, input);
        FB_EACH(part)
        q.t[part] = restore_infinity(codec, factors.infinities, q.t[part], input[part]);
      }
      rescale(codec, factors, q.scale, q.zero, q.t);
      store_batch(y, i, q.t);
    }
  });
}

void encode_elements(const Codec& element, const Factors& shared, Values x, int count, Codes to) {
  if (encoded_as_usual(element, shared, x, count, to)) return;
  const Factors factors = shared;
  with_constants<true>(element, [=](const Codec& codec) FB_LAMBDA {
    for (int i = 0; i < count; i += kBatch) {
      const Quotients q(codec, factors, x, i, !factors.is_ordinary);
      Ints codes[kParts];
      if (factors.is_ordinary) {
        FB_EACH(part) codes[part] = encode_number(codec, q.t[part], q.threshold[part]);
      } else {
        FB_EACH(part) codes[part] = encode(codec, q.t[part], q.threshold[part]);
        if (factors.infinities != Infinities::kOverflow) {
          Floats input[kParts];
          load_batch(x, i, input);
          FB_EACH(part)
          codes[part] = restore_infinity_code(codec, factors.infinities, codes[part], input[part]);
        }
        FB_EACH(part) codes[part] = q.scale[part] == q.scale[part] ? codes[part] : Ints{};
      }
      store_batch(to, i, codes);
    }
  });
}

void decode_elements(const Codec& element, const Factors& shared, Codes from, int count, Values y) {
  const Factors factors = shared;
  with_constants<false>(element, [=](const Codec& codec) FB_LAMBDA {
    // Sixteen values fit in one register or two, where a look-up beats any arithmetic.
    Floats low{}, high{};
    if (kLanes >= 8 && codec.bits <= 4) {
      Ints lanes;
      for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
      low = decode<Floats>(codec, lanes), high = decode<Floats>(codec, lanes + kLanes);
    }
    for (int i = 0; i < count; i += kBatch) {
      Ints codes[kParts];
      Floats values[kParts], scale[kParts] = {}, zero[kParts] = {};
      load_batch(from, i, codes);
      prefetch_batch(y, i + kStoreLookahead);
      if (kLanes >= 8 && codec.bits <= 4) {
        FB_EACH(part) values[part] = pick_of_sixteen(low, high, codes[part]);
      } else {
        FB_EACH(part) values[part] = decode<Floats>(codec, codes[part]);
      }
      if (factors.scales) load_factor(factors.scales, factors.is_coarse, i, scale);
      if (factors.zero_point != ZeroPoint::kNone)
        load_factor(factors.zeros, factors.is_coarse, i, zero);
      rescale(codec, factors, scale, zero, values);
      store_batch(y, i, values);
    }
  });
}

}  // namespace

extern const Stages kStages{kStreams,        widen_floats,         narrow_floats,  pack_codes,
                            unpack_codes,    draw_thresholds,      measure_runs,   choose_scales,
                            scale_values,    repeat_values,        round_elements, encode_elements,
                            decode_elements, quantize_microscaled, fence_stores};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
