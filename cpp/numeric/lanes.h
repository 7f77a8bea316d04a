// Codecs are templates over a lane type F: float or double, or on the CPU a vector of floats
// (numeric/cpu/vector.h). They use operators, ?: and what Lanes<F> supplies.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::numeric {

template <class Scalar>
struct Ieee;

template <>
struct Ieee<float> {
  using Int = int32_t;
  static constexpr int kMantissa = 23, kBias = 127;
  static constexpr Int kExponentMask = 0x7f800000, kMagnitudeMask = 0x7fffffff;
};

template <>
struct Ieee<double> {
  using Int = int64_t;
  static constexpr int kMantissa = 52, kBias = 1023;
  static constexpr Int kExponentMask = 0x7ff0000000000000, kMagnitudeMask = 0x7fffffffffffffff;
};

template <class F>
struct Lanes : Ieee<F> {
  using Scalar = F;
  using Int = typename Ieee<F>::Int;

  static FB_INLINE F splat(F value) { return value; }
  static FB_INLINE F to_float(Int value) { return static_cast<F>(value); }
  static FB_INLINE Int to_int(F value) { return static_cast<Int>(value); }
  static FB_INLINE Int shift_in_zeros(Int bits, int count) {
    if constexpr (sizeof(Int) == 4) return static_cast<uint32_t>(bits) >> count;
    return static_cast<uint64_t>(bits) >> count;
  }
  // Takes the bits of `inside` where the mask is set, and those of `outside` elsewhere.
  static FB_INLINE Int blend_bits(Int inside, Int outside, int32_t mask) {
#ifdef __CUDACC__
    // This is one instruction, which the compiler would split in two.
    if constexpr (sizeof(Int) == 4) {
      asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(inside) : "r"(outside), "r"(mask));
      return inside;
    }
#endif
    return (inside & mask) | (outside & ~Int{mask});
  }
  static FB_INLINE F lookup(const F* table, Int index) { return table[index]; }
  static FB_INLINE Int lookup(const int32_t* table, Int index) { return table[index]; }

#ifdef __CUDACC__
  static FB_INLINE F nearest_whole(F x) { return rint(x); }
  static FB_INLINE F truncate(F x) { return trunc(x); }
  static FB_INLINE F magnitude(F x) { return fabs(x); }
  static FB_INLINE F exact_multiply_add(F a, F b, F c) { return fma(a, b, c); }
  static FB_INLINE F fused_multiply_add(F a, F b, F c) { return fma(a, b, c); }
  static FB_INLINE F square_root(F x) { return sqrt(x); }
#else
  static FB_INLINE F nearest_whole(F x) { return static_cast<F>(__builtin_rint(x)); }
  static FB_INLINE F truncate(F x) { return static_cast<F>(__builtin_trunc(x)); }
  static FB_INLINE F magnitude(F x) { return static_cast<F>(__builtin_fabs(x)); }
  // The product must be exact, so that the bits are the same whether or not it is fused.
  static FB_INLINE F exact_multiply_add(F a, F b, F c) { return a * b + c; }
  static FB_INLINE F fused_multiply_add(F a, F b, F c) {
    return sizeof(F) == 4 ? __builtin_fmaf(a, b, c) : __builtin_fma(a, b, c);
  }
  static FB_INLINE F square_root(F x) { return static_cast<F>(__builtin_sqrt(x)); }
#endif

  // A NaN in x stays NaN.
  static FB_INLINE F at_most(F x, F limit) {
#ifdef __CUDACC__
    if constexpr (sizeof(F) == 4) {
      asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
      return x;
    }
#endif
    return lesser(limit, x);
  }

  static FB_INLINE F at_least(F x, F limit) {
#ifdef __CUDACC__
    if constexpr (sizeof(F) == 4) {
      asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
      return x;
    }
#endif
    return greater(limit, x);
  }
};

template <class F>
using IntOf = typename Lanes<F>::Int;
template <class F>
using ScalarOf = typename Lanes<F>::Scalar;

template <class F, class Number>
FB_INLINE F splat(Number value) {
  return Lanes<F>::splat(static_cast<ScalarOf<F>>(value));
}

template <class F>
FB_INLINE IntOf<F> splat_int(typename Ieee<ScalarOf<F>>::Int value) {
  return IntOf<F>{} + value;
}

template <class F>
FB_INLINE IntOf<F> bits_of(F x) {
  return bit_cast<IntOf<F>>(x);
}

// The exponent must be that of a normal number.
template <class F>
FB_INLINE F power_of_two(int exponent) {
  return bit_cast<F>(splat_int<F>(exponent + Lanes<F>::kBias) << Lanes<F>::kMantissa);
}

template <class F>
FB_INLINE F infinity() {
  return bit_cast<F>(splat_int<F>(Lanes<F>::kExponentMask));
}

template <class F>
FB_INLINE F not_a_number() {
  return bit_cast<F>(splat_int<F>(Lanes<F>::kMagnitudeMask));
}

template <class F>
FB_INLINE F magnitude(F x) {
  return Lanes<F>::magnitude(x);
}

// The sign bit of `value` must be clear, or the same as that of `sign`.
template <class F>
FB_INLINE F with_sign_of(F value, F sign) {
  return bit_cast<F>(bits_of(value) | (bits_of(sign) & ~Lanes<F>::kMagnitudeMask));
}

// Returns 2^floor(log2 |x|), which is zero for a subnormal and infinity for a NaN.
template <class F>
FB_INLINE F binade(F x) {
  return bit_cast<F>(bits_of(x) & Lanes<F>::kExponentMask);
}

// Returns 2 / power, which unlike 1 / power is normal for every normal power of two.
template <class F>
FB_INLINE F two_over(F power) {
  return bit_cast<F>(Lanes<F>::kExponentMask - bits_of(power));
}

// A NaN stays NaN.
template <class F>
FB_INLINE F clamp(F x, F lowest, F highest) {
  return Lanes<F>::at_most(Lanes<F>::at_least(x, lowest), highest);
}

}  // namespace fewbits::numeric
