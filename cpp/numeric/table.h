// This is the codec of any list of values. Deterministic rounding searches among thresholds that
// were worked out exactly beforehand, so the modes and the ties are data too.
#pragma once

#include "numeric/rounding.h"

namespace fewbits::numeric::table {

template <class F>
FB_INLINE F lookup_float(const float* values, IntOf<F> index) {
  if constexpr (sizeof(ScalarOf<F>) == sizeof(double)) {
    return values[index];
  } else {
    return Lanes<F>::lookup(values, index);
  }
}

template <class F, class Threshold>
FB_INLINE IntOf<F> rank_of(const Codec& codec, F x, Threshold threshold) {
  const ScalarOf<F>* thresholds;
  if constexpr (sizeof(ScalarOf<F>) == sizeof(double)) {
    thresholds = codec.table.double_thresholds;
  } else {
    thresholds = codec.table.float_thresholds;
  }
  IntOf<F> rank = splat_int<F>(0);
  for (int stride = 1 << (codec.bits - 1); stride > 0; stride >>= 1) {
    rank = x >= Lanes<F>::lookup(thresholds, rank + stride) ? rank + stride : rank;
  }
  if (codec.rounding != Rounding::kStochastic) return rank;

  // The thresholds are those of rounding down, and the last value repeats to the array's end.
  const IntOf<F> next = lesser(rank + 1, splat_int<F>((1 << codec.bits) - 1));
  const F below = lookup_float<F>(codec.table.value_of_rank, rank);
  const F above = lookup_float<F>(codec.table.value_of_rank, next);
  // The values are halved where the gap between them could overflow.
  const F unit = above - below == infinity<F>() ? splat<F>(0.5) : splat<F>(1);
  const F gap = above * unit - below * unit;
  const auto is_negative = x < splat<F>(0);
  const F outward = is_negative ? above * unit - x * unit : x * unit - below * unit;
  return reaches(outward / gap, threshold) != is_negative ? next : rank;
}

template <class F>
FB_INLINE auto is_in_reach(const Codec& codec, F x) {
  const F least = splat<F>(codec.least_input), most = splat<F>(codec.most_input);
  return (x >= least) & (x <= most);
}

// A NaN, or an input that overflows, is returned as it is.
template <class F, class Threshold>
FB_INLINE F round(const Codec& codec, F x, Threshold threshold) {
  const F value = lookup_float<F>(codec.table.value_of_rank, rank_of(codec, x, threshold));
  return is_in_reach(codec, x) ? value : x;
}

template <class F>
FB_INLINE F value_of(const Codec& codec, IntOf<F> code) {
  // The spare lanes of a vector may hold anything.
  return lookup_float<F>(codec.table.value_of_code, code & ((1 << codec.bits) - 1));
}

}  // namespace fewbits::numeric::table
