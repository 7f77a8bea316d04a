// Quantizes to a format with micro-exponents, to the bits of convert_runs in a quarter of its
// instructions, so that memory bounds the speed. A thread takes one span. A warp that meets a top
// scale which is NaN or extreme leaves its spans to convert_runs.
#pragma once

#include "quant/cuda/convert_levels.cuh"
#include "quant/micro_exponents.h"

namespace fewbits::quant::cuda {

// Returns the largest magnitude in each run of a level that the span touches, given those of the
// finest level's runs.
template <class Config, int kIndex, int kBlocks>
FB_INLINE float reach_of_run(const float (&reaches)[kBlocks], int run) {
  constexpr int kRun = Config::kRuns[kScales][kIndex];
  constexpr int kEach = kBlocks / ceil_div(Config::kSpan, kRun);
  Range<float> range{0, reaches[run * kEach]};
  FB_UNROLL
  for (int i = 1; i < kEach; ++i) range = merge(range, {0, reaches[run * kEach + i]});
  return reduce_lanes(range, ceil_div(kRun, Config::kSpan), false).highest;
}

template <class Config, int kIndex>
FB_INLINE void store_runs(const LevelArguments& arguments, bool exists, uint32_t codes) {
  constexpr int kRun = Config::kRuns[kScales][kIndex], kBits = Config::kLevelBits[kScales][kIndex];
  store_fields<ceil_div(Config::kSpan, kRun) * kBits, ceil_div(kRun, Config::kSpan)>(
      arguments.levels[kScales][kIndex].codes,
      packed_bytes(uint64_t(arguments.elements) / kRun, kBits), exists ? codes : 0);
}

// Chooses and stores the micro-exponents from level kIndex down, and divides `inverses` by them.
template <class Config, int kIndex, int kBlocks>
FB_INLINE void choose_micro(const LevelArguments& arguments, bool exists,
                            const float (&reaches)[kBlocks], float (&inverses)[kBlocks]) {
  if constexpr (kIndex >= 0) {
    constexpr int kOwn = ceil_div(Config::kSpan, Config::kRuns[kScales][kIndex]);
    const MicroExponent level = micro_exponent(level_in<Config>(kScales, kIndex));
    uint32_t codes = 0;
    FB_UNROLL
    for (int run = 0; run < kOwn; ++run) {
      const int first = run * (kBlocks / kOwn);
      const float above = inverses[first];
      const bool is_high = reach_of_run<Config, kIndex>(reaches, run) * above >= level.threshold;
      if (is_high == (level.high_code != 0)) codes |= 1u << run;
      FB_UNROLL
      for (int i = first; i < first + kBlocks / kOwn; ++i) {
        inverses[i] = is_high ? above * level.over_high : above * level.over_low;
      }
    }
    store_runs<Config, kIndex>(arguments, exists, codes);
    choose_micro<Config, kIndex - 1>(arguments, exists, reaches, inverses);
  }
}

// `factor` turns x into steps.
FB_INLINE uint32_t code_in_steps(const Codec& element, float x, float factor) {
  constexpr float kAnchor = 0x1p23f;
  const bool ties_away = element.rounding == Rounding::kNearestAway;
  const float whole = ties_away ? __fadd_rz(__fadd_rz(magnitude(x) * factor, 0.5f), kAnchor)
                                : fmaf(magnitude(x), factor, kAnchor);
  const float most = kAnchor + static_cast<float>(element.highest) * steps_in_one(element);
  // Where ties go away, -0 counts as +0.
  const int32_t sign =
      Lanes<float>::shift_in_zeros(bits_of(ties_away ? x + 0.0f : x), 32 - element.bits);
  return Lanes<float>::blend_bits(bits_of(fminf(whole, most)), sign, (1 << (element.bits - 1)) - 1);
}

template <class Config>
FB_INLINE void convert_micro(const LevelArguments& arguments) {
  constexpr int kSpan = Config::kSpan, kRun = Config::kRuns[kScales][0], kBlocks = kSpan / kRun;
  constexpr int kTop = Config::kLevels[kScales] - 1;
  constexpr int kTopRuns = ceil_div(kSpan, Config::kRuns[kScales][kTop]);
  const Nesting& nesting = Config::nesting();
  const uint64_t first = thread_index() * kSpan;
  const bool exists = first < arguments.elements;
  Span<Config::kInput, kSpan> x;
  if (exists) x.read(arguments.operands.input, first, true);

  float reaches[kBlocks], inverses[kBlocks];
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    float& reach = reaches[i / kRun];
    reach = i % kRun ? Lanes<float>::at_least(reach, magnitude(x[i])) : magnitude(x[i]);
  }
  uint32_t top_codes = 0;
  bool is_moderate = true;
  FB_UNROLL
  for (int run = 0; run < kTopRuns; ++run) {
    const float reach = reach_of_run<Config, kTop>(reaches, run);
    const Chosen<float> chosen = choose_level(nesting, level_in<Config>(kScales, kTop),
                                              Config::own_element(), true, reach, 1.0f);
    top_codes |= static_cast<uint32_t>(chosen.code) << run * Config::kLevelBits[kScales][kTop];
    const float scale = reach == 0 ? 1 : chosen.product;
    is_moderate &= scale >= kLeastMicroScale && scale <= kMostMicroScale;
    const float inverse = nesting.division == Division::kHif ? round_to_bfloat16(reciprocal(scale))
                                                             : two_over(scale) * 0.5f;
    FB_UNROLL
    for (int i = 0; i < kBlocks / kTopRuns; ++i) inverses[run * (kBlocks / kTopRuns) + i] = inverse;
  }
  if (__builtin_expect(__any_sync(~0u, !is_moderate), false))
    return convert_runs<Config>(arguments);
  store_runs<Config, kTop>(arguments, exists, top_codes);
  choose_micro<Config, kTop - 1>(arguments, exists, reaches, inverses);

  const Codec& element = Config::element();
  Words<kSpan * Config::kBits / 8> codes;
  FB_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    const float factor = inverses[i / kRun] * steps_in_one(element);
    codes.insert(i, Config::kBits, code_in_steps(element, x[i], factor));
  }
  if (exists) codes.store(arguments.operands.codes + first / 8 * Config::kBits);
}

}  // namespace fewbits::quant::cuda
