// These stages choose scales and read them back. Only stages.isa.cpp includes them.
#pragma once

#include "numeric/cpu/vector.h"
#include "quant/cpu/stages.h"
#include "quant/search.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

template <class Work, class F>
static Affine<float> search_block(const Scaling& scaling, const Codec& element,
                                  const Operands& operands, int64_t block, Range<float> range,
                                  Affine<float> start, float global) {
  constexpr int kWide = sizeof(F) / sizeof(float);
  float factors[kCandidates], scales[kCandidates], zeros[kCandidates], errors[kCandidates];
  for (int i = 0; i < kCandidates; ++i) factors[i] = candidate_factor(i);
  const Box box = box_of(operands.blocking, block);
  for (int i = 0; i < kCandidates; i += kWide) {
    const Candidate<F> tried = try_candidate<Work, F>(
        scaling, element, operands, box, {splat<F>(range.lowest), splat<F>(range.highest)},
        {splat<F>(start.scale), splat<F>(start.zero)}, splat<F>(global), load<F>(factors + i));
    store(scales + i, tried.stored.scale);
    store(zeros + i, tried.stored.zero);
    store(errors + i, tried.error);
  }
  int best = 0;
  for (int i = 1; i < kCandidates; ++i) best = errors[i] < errors[best] ? i : best;
  return {scales[best], zeros[best]};
}

FB_INLINE Floats load_given(const Given& given, int64_t first_block, int count) {
  Floats values{};
  for (int lane = 0; given.is_present && lane < lesser(count, kLanes); ++lane) {
    values[lane] = given.at(first_block + lane);
  }
  return values;
}

static void choose_scales(const Scaling& shared, const Codec& element, const Operands& operands,
                          float global, Keys keys, int64_t first_block, int count,
                          int32_t* scale_codes, float* zeros) {
  const Scaling scaling = shared;
  const bool searches = scaling.searches && !operands.given_scale.is_present;
  // The commonest case has a loop to itself, which is a third as long.
  if (!searches && !keys.lowest && !operands.given_scale.is_present) {
    const Codec codec = element;
    for (int i = 0; i < count; i += kLanes) {
      const Range<Floats> range{{}, load<Floats>(keys.highest + i)};
      store(scale_codes + i,
            scale_code(scaling, derive_scale(scaling, codec, range, splat<Floats>(global))));
    }
    return;
  }
  for (int i = 0; i < count; i += kLanes) {
    Range<Floats> range{{}, from_ordered_key<Floats>(load<Ints>(keys.highest + i))};
    if (keys.lowest) range.lowest = from_ordered_key<Floats>(~load<Ints>(keys.lowest + i));
    const Affine<Floats> given{load_given(operands.given_scale, first_block + i, count - i),
                               load_given(operands.given_zero, first_block + i, count - i)};
    Affine<Floats> chosen =
        choose_affine(scaling, element, operands, range, given, splat<Floats>(global));
    for (int lane = 0; searches && lane < lesser(count - i, kLanes); ++lane) {
      if (chosen.scale[lane] != chosen.scale[lane]) continue;
      const auto search =
          element.needs_double ? search_block<double, float> : search_block<Floats, Floats>;
      const Affine<float> best = search(shared, element, operands, first_block + i + lane,
                                        {range.lowest[lane], range.highest[lane]},
                                        {chosen.scale[lane], chosen.zero[lane]}, global);
      chosen.scale[lane] = best.scale;
      chosen.zero[lane] = best.zero;
    }
    store(scale_codes + i, scale_code(scaling, chosen.scale));
    store(zeros + i, chosen.zero);
  }
}

static ScaleFacts scale_values(const Scaling& shared, const int32_t* codes, int count, float global,
                               float safe, float* scales) {
  const Scaling scaling = shared;
  Ints lanes, is_special{}, is_large{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  for (int i = 0; i < count; i += kLanes) {
    const Floats scale = full_scale(scaling, splat<Floats>(global),
                                    scale_value<Floats>(scaling, load<Ints>(codes + i)));
    store(scales + i, scale);
    is_special |= ~(scale > 0) & (lanes < count - i);
    is_large |= (magnitude(scale) >= safe) & (lanes < count - i);
  }
  return {!Lanes<Floats>::any(is_special), !Lanes<Floats>::any(is_large)};
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
