// These are the operations that every expression is made of, for any lane type. A truth value is
// 0 or 1. python/fewbits/_expressions/ defines all of torch's functions in terms of them.
#pragma once

#include "expression/functions.h"
#include "quant/scaling.h"

#ifdef __CUDACC__
#include "numeric/gpu_instructions.cuh"
#endif

// apply() defines each of these.
// clang-format off
#define FB_ELEMENTWISE_OPS(X) \
  X(Add) X(Subtract) X(Multiply) X(Divide) X(Negate) X(Magnitude) X(CopySign) X(Minimum) \
  X(Maximum) X(Round) X(Truncate) X(Less) X(LessEqual) X(Equal) X(Select) X(Sqrt) X(Exp) \
  X(Exp2) X(Expm1) X(Log) X(Log2) X(Log1p) X(Power) X(Sigmoid) X(Tanh) X(NormalCdf) X(Erf) \
  X(Sin) X(Cos) X(Atan)
#define FB_OTHER_OPS(X) \
  X(Argument) X(Constant) X(FakeQuantize) X(RowLength) X(RowSum) X(RowMaximum)
// clang-format on

// The source of an expression does each operation for all of a thread's elements, and only then the
// next one. A division's branch then parts no long chain from its neighbours.
#define FB_EACH_ELEMENT FB_UNROLL for (int i = 0; i < kCount; ++i)

namespace fewbits::expression {

#define FB_ENUMERATOR(name) k##name,
enum class Op : int32_t { FB_ELEMENTWISE_OPS(FB_ENUMERATOR) FB_OTHER_OPS(FB_ENUMERATOR) };
#undef FB_ENUMERATOR

template <class F, class Mask>
FB_INLINE F truth(Mask mask) {
  return mask ? splat<F>(1) : splat<F>(0);
}

// It keeps a NaN on either side, and puts -0 under +0, as a GPU's and NEON's instructions do.
template <class F>
FB_INLINE F maximum(F a, F b) {
#ifdef __CUDACC__
  if constexpr (!kIsDouble<F>) return Lanes<F>::at_least(a, b);
#endif
  return a == b ? bit_cast<F>(bits_of(a) & bits_of(b)) : (a > b) | (a != a) ? a : b;
}

template <class F>
FB_INLINE F minimum(F a, F b) {
#ifdef __CUDACC__
  if constexpr (!kIsDouble<F>) return Lanes<F>::at_most(a, b);
#endif
  return a == b ? bit_cast<F>(bits_of(a) | bits_of(b)) : (a < b) | (a != a) ? a : b;
}

template <Op kOp, class F>
FB_INLINE F apply(F a, [[maybe_unused]] F b = {}, [[maybe_unused]] F c = {}) {
  if constexpr (kOp == Op::kAdd) return a + b;
  if constexpr (kOp == Op::kSubtract) return a - b;
  if constexpr (kOp == Op::kMultiply) return a * b;
  if constexpr (kOp == Op::kDivide) return a / b;
  if constexpr (kOp == Op::kNegate) return -a;
  if constexpr (kOp == Op::kMagnitude) return magnitude(a);
  // Devices give a NaN different signs, so it counts as positive.
  if constexpr (kOp == Op::kCopySign) return b != b ? magnitude(a) : with_sign_of(magnitude(a), b);
  if constexpr (kOp == Op::kMinimum) return minimum(a, b);
  if constexpr (kOp == Op::kMaximum) return maximum(a, b);
  if constexpr (kOp == Op::kRound) return Lanes<F>::nearest_whole(a);
  if constexpr (kOp == Op::kTruncate) return Lanes<F>::truncate(a);
  if constexpr (kOp == Op::kLess) return truth<F>(a < b);
  if constexpr (kOp == Op::kLessEqual) return truth<F>(a <= b);
  if constexpr (kOp == Op::kEqual) return truth<F>(a == b);
  if constexpr (kOp == Op::kSelect) return a != splat<F>(0) ? b : c;
  if constexpr (kOp == Op::kSqrt) return Lanes<F>::square_root(a);
  if constexpr (kOp == Op::kExp) return exponential<false>(a);
  if constexpr (kOp == Op::kExp2) return exponential<true>(a);
  if constexpr (kOp == Op::kExpm1) return exponential_minus_one(a);
  if constexpr (kOp == Op::kLog) return logarithm<false>(a);
  if constexpr (kOp == Op::kLog2) return logarithm<true>(a);
  if constexpr (kOp == Op::kLog1p) return logarithm_of_one_plus(a);
  if constexpr (kOp == Op::kPower) return power(a, b);
  if constexpr (kOp == Op::kSigmoid) return sigmoid(a);
  if constexpr (kOp == Op::kTanh) return hyperbolic_tangent(a);
  if constexpr (kOp == Op::kNormalCdf) return normal_cdf(a);
  if constexpr (kOp == Op::kErf) return error_function(a);
  if constexpr (kOp == Op::kSin) return sine(a, 0);
  if constexpr (kOp == Op::kCos) return sine(a, 1);
  if constexpr (kOp == Op::kAtan) return arctangent(a);
}

#ifdef __CUDACC__
// Says whether quotient_by is right for them, with a divisor from 2^-40 to 2^40.
template <int kCount>
FB_INLINE bool are_tame_dividends(const float (&x)[kCount]) {
  // Doubling drops the sign, and taking 1 away sends a zero to the top.
  uint32_t least = ~0u;
  float most = 0;
  FB_EACH_ELEMENT least = lesser(least, bit_cast<uint32_t>(x[i]) * 2 - 1);
  FB_EACH_ELEMENT most = Lanes<float>::at_least(most, magnitude(x[i]));
  return most <= 0x1p60f && least >= (127 - 60) << 24;
}

// Divides a thread's elements by one number, with one reciprocal and one test of the ranges.
template <class F, int kCount>
FB_INLINE void divide_each(const F (&x)[kCount], F divisor, F (&quotients)[kCount]) {
  if constexpr (!kIsDouble<F> && kCount > 1) {
    const bool are_tame = are_tame_dividends(x);
    if (divisor >= 0x1p-40f && divisor <= 0x1p40f && are_tame) {
      const float inverse = numeric::reciprocal_of(divisor);
      FB_EACH_ELEMENT quotients[i] = numeric::quotient_by(x[i], divisor, inverse);
      return;
    }
  }
  FB_EACH_ELEMENT quotients[i] = x[i] / divisor;
}

// Does the same with a divisor for each element.
template <class F, int kCount>
FB_INLINE void divide_each(const F (&x)[kCount], const F (&divisors)[kCount],
                           F (&quotients)[kCount]) {
  if constexpr (!kIsDouble<F> && kCount > 1) {
    // Hopper compares three integers at once. As integers, negative numbers are too large.
    uint32_t least = ~0u, most = 0;
    FB_EACH_ELEMENT least = lesser(least, bit_cast<uint32_t>(divisors[i]));
    FB_EACH_ELEMENT most = greater(most, bit_cast<uint32_t>(divisors[i]));
    if (are_tame_dividends(x) && least >= (127 - 40) << 23 && most <= (127 + 40) << 23) {
      FB_EACH_ELEMENT quotients[i] =
          numeric::quotient_by(x[i], divisors[i], numeric::reciprocal_of(divisors[i]));
      return;
    }
  }
  FB_EACH_ELEMENT quotients[i] = x[i] / divisors[i];
}

// These are the steps of the GPU's own square root, with one test of the range for all the
// elements. The sum changes none of them but zero, whose root then comes out right too.
template <class F, int kCount>
FB_INLINE void square_root_each(const F (&x)[kCount], F (&roots)[kCount]) {
  if constexpr (!kIsDouble<F> && kCount > 1) {
    uint32_t least = ~0u, most = 0;
    FB_EACH_ELEMENT least = lesser(least, bit_cast<uint32_t>(x[i]) - 1);
    FB_EACH_ELEMENT most = greater(most, bit_cast<uint32_t>(x[i]));
    if (least >= (127 - 100) << 23 && most < 255u << 23) {
      FB_EACH_ELEMENT {
        float inverse;
        asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x[i] + 0x1p-126f));
        const float estimate = x[i] * inverse;
        roots[i] = fmaf(fmaf(-estimate, estimate, x[i]), inverse * 0.5f, estimate);
      }
      return;
    }
  }
  FB_EACH_ELEMENT roots[i] = Lanes<F>::square_root(x[i]);
}
#endif

// Gives the bits of fewbits.fake_quantize under a given scale, which a plain cast ignores.
template <class F>
FB_INLINE F fake_quantize(const numeric::Codec& element, const quant::Scaling& scaling, F x,
                          F scale, F zero) {
  using namespace quant;
  if constexpr (kIsDouble<F>) {
    return fake_quantize<float>(element, scaling, x, scale, zero);
  } else {
    if (!scaling.is_scaled) {
      return restore_infinity(element, scaling.infinities, round_to_format(element, x, x), x);
    }
    scale = accept_scale(scaling, scale);
    const F t = add_zero_point(element, scaling.zero_point, divide(x, scale), zero, x);
    const F value =
        restore_infinity(element, scaling.infinities, round_to_format(element, t, t), x);
    return keep_finite(apply_scale(scaling.zero_point, value, {scale, zero}), value, scale,
                       largest_float(FloatType::kFloat32));
  }
}

// The CPU interprets one of these (cpu/program.h). These two evaluate one element.
struct Program;
#ifndef __CUDACC__
void evaluate(const Program& program, const float* arguments, float* results);
void evaluate(const Program& program, const double* arguments, double* results);
#endif

}  // namespace fewbits::expression
