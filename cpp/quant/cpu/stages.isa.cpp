// This file has the stages that round, encode and decode, and this instruction set's table of all
// the stages.
#include <type_traits>

#include "quant/cpu/fast_path.h"
#include "quant/cpu/measure.h"
#include "quant/cpu/microscaled.h"
#include "quant/cpu/moves.h"
#include "quant/cpu/scales.h"
#include "quant/cpu/thresholds.h"
#include "quant/update.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// This says what a loop is for. Each specialized loop costs about a second of the build, so few
// uses have one.
enum class Use { kDecode, kRound, kCast };

// If the codec is a common one, calls loop(codec) with its main fields turned into constants, so
// that the loop has no branches on the format left in it. Returns whether it did.
template <Use kUse, class Loop>
FB_INLINE bool ran_with_constants(Codec codec, Loop loop) {
  constexpr bool kRounds = kUse != Use::kDecode;
  constexpr Overflow kSaturate = Overflow::kSaturate, kInfinity = Overflow::kInfinity;
  const auto ran = [&](Kind kind, Rounding rounding, Overflow overflow) FB_LAMBDA {
    if (codec.kind != kind || (kRounds && codec.rounding != rounding) || codec.overflow != overflow)
      return false;
    Codec constant = codec;
    constant.kind = kind;
    constant.rounding = rounding;
    constant.overflow = overflow;
    constant.has_negative_zero = kind == Kind::kMinifloat;
    constant.has_subnormals = constant.has_zero = true;
    loop(constant);
    return true;
  };
  const auto ran_kind = [&](Kind kind, Overflow overflow) FB_LAMBDA {
    const Rounding own = kind == Kind::kHiFloat8 ? Rounding::kNearestAway : Rounding::kNearestEven;
    return ran(kind, own, overflow) || (kRounds && ran(kind, Rounding::kStochastic, overflow));
  };
  const auto ran_saturating = [&](Kind kind) FB_LAMBDA {
    return ran_kind(kind, kSaturate) ||
           (kUse == Use::kRound && ran(kind, Rounding::kNearestAway, kSaturate));
  };
  if constexpr (kIsTuned) {
    if (minifloat::has_common_grid(codec)) {
      return ran_saturating(Kind::kMinifloat) ||
             (kUse == Use::kCast && ran_kind(Kind::kMinifloat, kInfinity));
    }
    // bfloat16 has too much range for those loops.
    if (minifloat::is_like_ieee(codec))
      return kUse == Use::kCast && ran_kind(Kind::kMinifloat, kSaturate);
    if (codec.bits <= 16 && ran_saturating(Kind::kInteger)) return true;
    return ran_kind(Kind::kHiFloat8, kSaturate) ||
           (kUse == Use::kCast && ran_kind(Kind::kHiFloat8, kInfinity));
  }
  return false;
}

template <Use kUse, class Loop>
FB_INLINE void with_constants(Codec codec, Loop loop) {
  if (!ran_with_constants<kUse>(codec, loop)) loop(codec);
}

FB_INLINE void load_factor(const float* factors, bool is_coarse, int i, Floats (&values)[kParts]) {
  if (is_coarse) {
    FB_EACH(part) values[part] = factor_at(factors, true, i + part * kLanes);
  } else {
    FB_EACH(part) values[part] = factor_at(factors + i, false, part * kLanes);
  }
}

// Calls convert(codec, factors, i, thresholds) for the batch at each i. With quick thresholds it
// may return false, having stored nothing, for a batch in doubt or with special values. Those are
// done again at the end, which keeps their code out of the loops.
template <class Convert>
FB_INLINE void for_each_batch(const Codec& element, const Factors& shared, int count,
                              Convert convert) {
  int refused[kChunk / kBatch], refusals = 0;
  const auto loop = [&](const Codec& codec, const Factors& factors) FB_LAMBDA {
    for (int i = 0; i < count; i += kBatch) {
      QuickThresholds thresholds(codec, factors.random, i);
      if (__builtin_expect(!convert(codec, factors, i, thresholds), false)) refused[refusals++] = i;
    }
  };
  // As constants, these leave a plain cast's loop far more registers.
  Factors unscaled = shared;
  unscaled.scales = nullptr, unscaled.is_ordinary = false;
  const auto cast = [&](const Codec& codec) FB_LAMBDA { loop(codec, unscaled); };
  if (shared.scales || !ran_with_constants<Use::kCast>(element, cast)) {
    const Factors factors = shared;
    with_constants<Use::kRound>(element,
                                [&](const Codec& codec) FB_LAMBDA { loop(codec, factors); });
  }
  for (int done = 0; done < refusals; ++done) {
    const ExactThresholds thresholds(element, shared.random, refused[done]);
    convert(element, shared, refused[done], thresholds);
  }
}

// This holds the quotients of a batch with their zero points added, and the factors that made them.
struct Quotients {
  Floats t[kParts], scale[kParts], zero[kParts];

  template <class Thresholds>
  FB_INLINE Quotients(const Codec& codec, const Factors& factors, Values x, int i, bool drops_nan,
                      Thresholds& thresholds) {
    // They are set one by one, because `= {}` becomes a `rep stos`, which takes longer than all the
    // rest.
    FB_EACH(part) scale[part] = zero[part] = Floats{};
    load_batch(x, i, t);
    prefetch_batch(x, factors.lookahead, i);
    if (!factors.scales) return;
    load_factor(factors.scales, factors.is_coarse, i, scale);
    if (factors.are_positive) {
      FB_EACH(part) t[part] /= scale[part];
    } else {
      FB_EACH(part) t[part] = divide(t[part], scale[part]);
    }
    if (codec.kind != Kind::kInteger || factors.zero_point == ZeroPoint::kNone) return;
    load_factor(factors.zeros, factors.is_coarse, i, zero);
    if (drops_nan) FB_EACH(part) t[part] = t[part] != t[part] ? Floats{} : t[part];
    FB_EACH(part)
    t[part] = add_zero_point(codec, factors.zero_point, t[part], zero[part], thresholds[part]);
  }

  // If so, neither an input nor a scale is special. One sum is quicker than a test of each part.
  FB_INLINE bool are_finite() const {
    const Floats sum = (t[0] + t[1]) + (t[2] + t[3]);
    return !Lanes<Floats>::any(sum - sum != Floats{});
  }
};

FB_INLINE void rescale(const Codec& codec, const Factors& factors, const Floats (&scale)[kParts],
                       const Floats (&zero)[kParts], Floats (&values)[kParts]) {
  if (!factors.scales) return;
  const ZeroPoint mode =
      codec.kind == Kind::kInteger ? ZeroPoint::kBeforeRounding : ZeroPoint::kNone;
  const auto scaled = [&](int part) FB_LAMBDA {
    return apply_scale<Floats>(mode, values[part], {scale[part], zero[part]});
  };
  if (__builtin_expect(bits_of(factors.largest) == 0, true)) {
    FB_EACH(part) values[part] = scaled(part);
  } else {
    FB_EACH(part)
    values[part] = keep_finite(scaled(part), values[part], scale[part], factors.largest);
  }
}

void round_elements(const Codec& element, const Factors& shared, Values x, int count, Values y,
                    uint8_t* clamped) {
  const auto convert = [=](const Codec& codec, const Factors& factors, int i,
                           auto& thresholds) FB_LAMBDA {
    constexpr bool kIsQuick = std::remove_reference_t<decltype(thresholds)>::kAreQuick;
    Quotients q(codec, factors, x, i, false, thresholds);
    prefetch_batch(y, i + kStoreLookahead);
    if (kIsQuick && factors.infinities != Infinities::kOverflow && !q.are_finite()) return false;
    if (clamped) {
      Ints flags[kParts];
      FB_EACH(part)
      flags[part] = is_out_of_range(codec, round_to_grid(codec, q.t[part], thresholds[part])) & 1;
      store(clamped + i, join_bytes(flags));
    }
    FB_EACH(part) q.t[part] = round_to_format(codec, q.t[part], thresholds[part]);
    if (thresholds.are_in_doubt()) return false;
    if constexpr (!kIsQuick) {
      Floats input[kParts];
      load_batch(x, i, input);
      FB_EACH(part) q.t[part] = restore_infinity(codec, factors.infinities, q.t[part], input[part]);
    }
    rescale(codec, factors, q.scale, q.zero, q.t);
    store_batch(y, i, q.t);
    return true;
  };
  for_each_batch(element, shared, count, convert);
}

void encode_elements(const Codec& element, const Factors& shared, Values x, int count, Codes to) {
  if (try_fast_path(element, shared, x, count, to)) return;
  const auto convert = [=](const Codec& codec, const Factors& factors, int i,
                           auto& thresholds) FB_LAMBDA {
    constexpr bool kIsQuick = std::remove_reference_t<decltype(thresholds)>::kAreQuick;
    const Quotients q(codec, factors, x, i, !kIsQuick, thresholds);
    Ints codes[kParts];
    if (kIsQuick && !factors.is_ordinary && !q.are_finite()) return false;
    if (kIsQuick && codec.overflow == Overflow::kSaturate) {
      FB_EACH(part) codes[part] = encode_number(codec, q.t[part], thresholds[part]);
    } else {
      FB_EACH(part) codes[part] = encode(codec, q.t[part], thresholds[part]);
    }
    if (thresholds.are_in_doubt()) return false;
    if constexpr (!kIsQuick) {
      Floats input[kParts];
      load_batch(x, i, input);
      FB_EACH(part) {
        codes[part] = restore_infinity_code(codec, factors.infinities, codes[part], input[part]);
        codes[part] = q.scale[part] == q.scale[part] ? codes[part] : Ints{};
      }
    }
    store_batch(to, i, codes);
    return true;
  };
  for_each_batch(element, shared, count, convert);
}

void decode_elements(const Codec& element, const Factors& shared, Codes from, int count, Values y) {
  const Factors factors = shared;
  with_constants<Use::kDecode>(element, [=](const Codec& codec) FB_LAMBDA {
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

void raise_values(float floor, int count, float* values) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store(values + i, raised_to(splat<Floats>(floor), load<Floats>(values + i)));
  }
  for (; i < count; ++i) values[i] = raised_to(floor, values[i]);
}

}  // namespace

extern const Stages kStages{kStreams,        widen_floats,    narrow_floats,        pack_codes,
                            unpack_codes,    draw_first_bits, measure_runs,         choose_scales,
                            scale_values,    repeat_values,   raise_values,         round_elements,
                            encode_elements, decode_elements, quantize_microscaled, fence_stores};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
