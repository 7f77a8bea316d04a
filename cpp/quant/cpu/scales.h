// The stages that measure blocks and choose their scales. Part of stages.isa.cpp.
#pragma once

#include "numeric/cpu/vector.h"
#include "quant/cpu/stages.h"
#include "quant/search.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

enum class Side { kMagnitude, kHighest, kLowest };

template <Side kSide, class F>
FB_INLINE IntOf<F> key_of(F x) {
  if (kSide == Side::kMagnitude) return bits_of(magnitude(x));
  return kSide == Side::kHighest ? ordered_key(x) : ~ordered_key(x);
}

// A run of at least one vector, reduced to one vector. The last load may overlap the one before.
template <Side kSide>
FB_INLINE Ints fold_run(const float* x, int length) {
  Ints keys = key_of<kSide>(load<Floats>(x + length - kLanes));
  for (int i = 0; i < length - kLanes; i += kLanes) {
    keys = greater(keys, key_of<kSide>(load<Floats>(x + i)));
  }
  return keys;
}

FB_INLINE Ints fold_pairs(Ints a, Ints b) {
  return greater(every_other<0>(a, b), every_other<1>(a, b));
}

// kRuns runs in one vector, each in kLanes / kRuns adjacent lanes: far fewer shuffles than reducing
// each run across its lanes.
template <Side kSide, int kRuns>
FB_INLINE Ints fold_runs(const float* x, int length) {
  if constexpr (kRuns == 1) {
    return fold_run<kSide>(x, length);
  } else {
    return fold_pairs(fold_runs<kSide, kRuns / 2>(x, length),
                      fold_runs<kSide, kRuns / 2>(x + kRuns / 2 * length, length));
  }
}

template <Side kSide>
static void measure_side(const float* x, int length, int runs, int32_t* keys) {
  int run = 0;
  if (length == 1 || length >= kLanes) {
    for (; run + kLanes <= runs; run += kLanes) {
      const float* first = x + run * length;
      const Ints found = length == 1            ? key_of<kSide>(load<Floats>(first))
                         : length == kLanes     ? fold_runs<kSide, kLanes>(first, kLanes)
                         : length == 2 * kLanes ? fold_runs<kSide, kLanes>(first, 2 * kLanes)
                                                : fold_runs<kSide, kLanes>(first, length);
      store(keys + run, greater(load<Ints>(keys + run), found));
    }
  }
  for (; run < runs; ++run) {
    const float* first = x + run * length;
    if (length >= kLanes) {
      Ints found = fold_run<kSide>(first, length);
      FB_UNROLL
      for (int lanes = kLanes; lanes > 1; lanes /= 2) found = fold_pairs(found, found);
      keys[run] = greater<int32_t>(keys[run], found[0]);
    } else {
      for (int i = 0; i < length; ++i) keys[run] = greater(keys[run], key_of<kSide>(first[i]));
    }
  }
}

static void measure_runs(const float* x, int length, int runs, Keys keys) {
  if (!keys.lowest) return measure_side<Side::kMagnitude>(x, length, runs, keys.highest);
  measure_side<Side::kHighest>(x, length, runs, keys.highest);
  measure_side<Side::kLowest>(x, length, runs, keys.lowest);
}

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

static void scale_values(const Scaling& shared, const int32_t* codes, int count, float global,
                         float* scales) {
  const Scaling scaling = shared;
  for (int i = 0; i < count; i += kLanes) {
    store(scales + i, global * scale_value<Floats>(scaling, load<Ints>(codes + i)));
  }
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
