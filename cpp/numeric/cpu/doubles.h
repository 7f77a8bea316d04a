// This makes a register of doubles a lane type, beside the floats of vector.h. Only *.isa.cpp files
// may include it.
#pragma once

#include "numeric/cpu/vector.h"
#include "numeric/table.h"

namespace fewbits::numeric {

static constexpr int kDoubleLanes = kLanes / 2;

using Doubles = double __attribute__((vector_size(sizeof(Floats))));
using SignedLongs = int64_t __attribute__((vector_size(sizeof(Floats))));

template <>
struct Lanes<Doubles> : Ieee<double> {
  using Scalar = double;
  using Int = SignedLongs;

  static FB_INLINE Doubles splat(double value) { return value - Doubles{}; }
  static FB_INLINE Doubles to_float(Int value) { return __builtin_convertvector(value, Doubles); }
  static FB_INLINE Int shift_in_zeros(Int bits, int count) { return Int(Longs(bits) >> count); }
  static FB_INLINE Doubles magnitude(Doubles x) { return Doubles(Int(x) & kMagnitudeMask); }
  static FB_INLINE bool any(Int mask) { return Lanes<Floats>::any(Ints(mask)); }

  template <class Entry>
  static FB_INLINE Doubles lookup(const Entry* table, Int index) {
    Doubles found{};
    for (int lane = 0; lane < kDoubleLanes; ++lane) found[lane] = table[index[lane]];
    return found;
  }

#if defined(__AVX512F__)
  static FB_INLINE Doubles nearest_whole(Doubles x) {
    return _mm512_maskz_roundscale_pd(0xff, x, 8);
  }
  static FB_INLINE Doubles truncate(Doubles x) { return _mm512_maskz_roundscale_pd(0xff, x, 11); }
  static FB_INLINE Doubles at_most(Doubles x, Doubles top) {
    return _mm512_maskz_min_pd(0xff, top, x);
  }
  static FB_INLINE Doubles at_least(Doubles x, Doubles low) {
    return _mm512_maskz_max_pd(0xff, low, x);
  }
  static FB_INLINE Doubles exact_multiply_add(Doubles a, Doubles b, Doubles c) {
    return _mm512_fmadd_pd(a, b, c);
  }
#elif defined(__AVX2__)
  static FB_INLINE Doubles nearest_whole(Doubles x) { return _mm256_round_pd(x, 8); }
  static FB_INLINE Doubles truncate(Doubles x) { return _mm256_round_pd(x, 11); }
  static FB_INLINE Doubles at_most(Doubles x, Doubles limit) { return _mm256_min_pd(limit, x); }
  static FB_INLINE Doubles at_least(Doubles x, Doubles limit) { return _mm256_max_pd(limit, x); }
  static FB_INLINE Doubles exact_multiply_add(Doubles a, Doubles b, Doubles c) {
    return _mm256_fmadd_pd(a, b, c);
  }
#else
  static FB_INLINE Doubles nearest_whole(Doubles x) {
    const Doubles size = magnitude(x);
    return signed_like(size < 0x1p52 ? (size + 0x1p52) - 0x1p52 : size, x);
  }
  static FB_INLINE Doubles truncate(Doubles x) {
    const Doubles size = magnitude(x), nearest = nearest_whole(size);
    return signed_like(nearest > size ? nearest - 1.0 : nearest, x);
  }
  static FB_INLINE Doubles at_most(Doubles x, Doubles limit) { return lesser(limit, x); }
  static FB_INLINE Doubles at_least(Doubles x, Doubles limit) { return greater(limit, x); }
  static FB_INLINE Doubles exact_multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
  static FB_INLINE Doubles signed_like(Doubles size, Doubles x) {
    return Doubles(Int(size) | (Int(x) & ~kMagnitudeMask));
  }
#endif
};

template <>
FB_INLINE Doubles table::lookup_float<Doubles>(const float* values, SignedLongs index) {
  return Lanes<Doubles>::lookup(values, index);
}

}  // namespace fewbits::numeric
