// The epilogue turns a sum of products into an element of D, on every back end. Tuned kernels call
// finish() and code_of_result() on whole lanes, and general ones call write_result(), which does
// everything. Nothing is fused or reordered, so equal sums give equal bits on every device.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm {

using expression::kIsDouble;

// Returns Y, which the expression takes. `row_factor` is float(alpha) times A's scale, and
// `column_factor` is B's scale. A scale that is absent, or in the sum already, counts as 1. `c` is
// dequantized. Absent epilogue operands are not read.
template <class F>
FB_INLINE F finish(const Problem& problem, F sum, F row_factor, F column_factor, F c, F bias) {
  // The scales are multiplied first, so that a huge one and a tiny one cancel.
  F y = sum * (row_factor * column_factor);
  if (problem.c.values.is_present()) y = y + numeric::splat<F>(problem.beta.real) * c;
  if (problem.bias.is_present()) y = y + bias;
  return y;
}

// Returns the code of a quantized D, as quantize() gives it for these scales. F is double where the
// codec has needs_double set, and the quotient is rounded to float32 even then.
template <class F>
FB_INLINE numeric::IntOf<F> code_of_result(const Result& d, F y, F scale, F zero_point) {
  F input = y;
  if constexpr (kIsDouble<F>) input = static_cast<float>(y);
  if (d.scales.is_present()) y = quant::divide(y, scale);
  if constexpr (kIsDouble<F>) y = static_cast<float>(y);
  auto mode = quant::ZeroPoint::kNone;
  if (d.zero_points.is_present()) {
    mode =
        d.zero_point_after ? quant::ZeroPoint::kAfterRounding : quant::ZeroPoint::kBeforeRounding;
  }
  const numeric::Codec& codec = *d.values.element.codec;
  const auto code = quant::encode_quotient(codec, mode, /*is_derived=*/false, y, zero_point,
                                           numeric::splat<F>(0));
  if (codec.kind == numeric::Kind::kInteger) return code;
  return numeric::restore_infinity_code(codec, numeric::Infinities::kKept, code, input);
}

FB_INLINE int64_t highest_integer(const Element& element) {
  const int bits = lesser(element.bits - (element.storage == Storage::kSigned), 63);
  return static_cast<int64_t>((uint64_t{1} << bits) - 1);
}

// Returns the bits of a D that is not quantized. Integers saturate.
FB_INLINE uint64_t pattern_of(const Element& element, int64_t y) {
  if (element.bits == 64) return y;
  const int64_t highest = highest_integer(element);
  return greater(lesser(y, highest), element.storage == Storage::kSigned ? -highest - 1 : 0);
}

// Returns a float that any narrower type rounds as it would y itself: what is cut off sets its last
// bit.
template <class Real>
FB_INLINE float round_to_odd(Real y) {
  const float nearest = static_cast<float>(y);
  if (!kIsDouble<Real> || nearest == y || y != y) return nearest;
  const bool went_outward = (nearest > y) == (y > 0);
  return bit_cast<float>((bit_cast<uint32_t>(nearest) - went_outward) | 1);
}

template <class Real>
FB_PER_FORMAT uint64_t pattern_of(const Element& element, Real y) {
  const float single = round_to_odd(y);
  switch (element.storage) {
    case Storage::kFloat32:
      return bit_cast<uint32_t>(static_cast<float>(y));
    case Storage::kTfloat32:
      return single != single ? 0x7fffe000 : (bit_cast<uint32_t>(single) + 0x1000) & ~0x1fffu;
    case Storage::kFloat16:
      return numeric::to_float16(single);
    case Storage::kBfloat16:
      return numeric::to_bfloat16(single);
    case Storage::kFloat64:
      return bit_cast<uint64_t>(static_cast<double>(y));
    default:
      const double whole = y != y ? 0 : numeric::Lanes<double>::nearest_whole(y);
      if (element.storage == Storage::kUnsigned && element.bits == 64) {
        return whole >= 0x1p64 ? ~uint64_t{0} : static_cast<uint64_t>(greater(whole, 0.0));
      }
      if (whole >= 0x1p63) return pattern_of(element, highest_integer(element));
      return pattern_of(element, static_cast<int64_t>(greater(whole, -0x1p63)));
  }
}

// Returns whether the result is an integer that must not pass through a float.
FB_INLINE bool stays_integer(const Problem& problem) {
  const auto is_whole = [](double x) {
    return x == numeric::Lanes<double>::nearest_whole(x) && x > -0x1p63 && x < 0x1p63;
  };
  const auto is_unscaled = [](const Operand& operand) {
    const Element& element = operand.values.element;
    return element.storage == Storage::kAbsent ||
           (element.is_integer() && !operand.scales.is_present());
  };
  return problem.sum == Sum::kInteger && problem.d.values.element.is_integer() &&
         !problem.d.values.element.codec && is_unscaled(problem.a) && is_unscaled(problem.b) &&
         is_unscaled(problem.c) &&
         (!problem.bias.is_present() || problem.bias.element.is_integer()) &&
         problem.function != Function::kOther && is_whole(problem.alpha().real) &&
         is_whole(problem.alpha().imaginary) && is_whole(problem.beta.real) &&
         is_whole(problem.beta.imaginary);
}

// Returns whether a negative int64 result is truly below zero, and not a u64 of 2^63 or more.
FB_INLINE bool may_be_negative(const Problem& problem) {
  const auto is_signed = [](const Matrix& matrix) {
    return matrix.element.storage == Storage::kSigned;
  };
  return problem.d.values.element.is_complex || problem.alpha().real < 0 ||
         (problem.c.values.is_present() && problem.beta.real < 0) || is_signed(problem.a.values) ||
         is_signed(problem.b.values) || is_signed(problem.c.values) || is_signed(problem.bias);
}

template <class Real>
FB_INLINE Complex<Real> multiply_add(Complex<Real> x, Complex<Real> y, Complex<Real> sum) {
  return {sum.real + (x.real * y.real - x.imaginary * y.imaginary),
          sum.imaginary + (x.real * y.imaginary + x.imaginary * y.real)};
}

template <class To, class From>
FB_INLINE Complex<To> cast(Complex<From> x) {
  return {static_cast<To>(x.real), static_cast<To>(x.imaginary)};
}

// Loads an operand's element as a general kernel multiplies it. An integer Real gets it less its
// zero point, and a float Real gets it dequantized.
template <class Real, class AnyOperand>
FB_INLINE Complex<Real> load_term(const AnyOperand& operand, const BatchIndex& batch, int32_t i,
                                  int32_t j) {
  const Real imaginary = load_imaginary<Real>(operand.values, operand.values.offset(batch, i, j));
  if constexpr (static_cast<Real>(0.5) == 0) {
    return {operand.template centred<Real>(batch, i, j), imaginary};
  } else {
    return {operand.template dequantized<Real>(batch, i, j), imaginary};
  }
}

// Writes alpha * sum + beta * C + bias, for complex results and integer results.
template <class Real, class Needs>
FB_PER_FORMAT void write_linear(const Problem& problem, const BatchIndex& batch, int32_t m,
                                int32_t n, Complex<Real> sum) {
  Complex<Real> y = multiply_add(cast<Real>(problem.alpha()), sum, {0, 0});
  if constexpr (Needs::kAddend) {
    if (problem.c.values.is_present()) {
      y = multiply_add(cast<Real>(problem.beta), load_term<Real>(problem.c, batch, m, n), y);
    }
  }
  y.real += load_or<Real>(0, problem.bias, batch, m, n);
  y.imaginary += load_imaginary<Real>(problem.bias, problem.bias.offset(batch, m, n));
  if (problem.function == Function::kRelu) y.real = greater<Real>(y.real, 0);
  const Matrix& d = problem.d.values;
  if (d.element.storage == Storage::kUnsigned && may_be_negative(problem)) {
    y = {greater<Real>(y.real, 0), greater<Real>(y.imaginary, 0)};
  }
  const int64_t bit = d.offset(batch, m, n);
  store_bits(d.data, bit, d.element.bits, pattern_of(d.element, y.real));
  if (d.element.is_complex) {
    store_bits(d.data, bit + d.element.bits, d.element.bits, pattern_of(d.element, y.imaginary));
  }
}

// These flags say which branches of the epilogue are compiled. NVRTC inlines every branch before it
// drops any, which takes seconds, so a GPU kernel passes NeedsOf<Config> instead.
struct AnyNeeds {
  static constexpr bool kCodes = true, kWhole = true, kComplex = true, kAddend = true;
  static constexpr bool kDouble = true, kSingle = true;
  static constexpr int kArguments = kMostArguments, kResults = kMostResults;

#ifndef __CUDACC__
  template <class Real>
  static FB_INLINE void evaluate(const Problem& problem, const Real (&arguments)[kArguments][1],
                                 Real (&results)[kResults][1]) {
    if (!problem.program) return void(results[0][0] = arguments[0][0]);
    expression::evaluate(*problem.program, reinterpret_cast<const Real*>(arguments),
                         reinterpret_cast<Real*>(results));
  }
#endif
};

FB_INLINE constexpr bool has_whole_result(const Problem& problem) {
  return problem.d.values.element.is_integer() && !problem.d.values.element.codec;
}

FB_INLINE constexpr bool finishes_in_double(const Problem& problem) {
  return problem.sum == Sum::kFloat64 || problem.d.values.element.bits == 64 ||
         has_whole_result(problem);
}

// Stores one element of a real result, quantized or not.
template <class Needs, class Real>
FB_PER_FORMAT void store_result(const Result& d, const BatchIndex& batch, int32_t m, int32_t n,
                                Real y) {
  const Element& element = d.values.element;
  const int64_t bit = d.values.offset(batch, m, n);
  if constexpr (Needs::kCodes) {
    if (element.codec) {
      const float scale = d.scale(batch, m, n);
      const float zero_point = load_or(0.0f, d.zero_points, batch, m, n);
      return store_bits(d.values.data, bit, element.bits,
                        element.codec->needs_double
                            ? code_of_result<double>(d, y, scale, zero_point)
                            : code_of_result<float>(d, static_cast<float>(y), scale, zero_point));
    }
  }
  store_bits(d.values.data, bit, element.bits, pattern_of(element, y));
}

// Returns one element of Y, which is what an expression takes.
template <class Real, class Needs>
FB_INLINE Real finished_sum(const Problem& problem, const BatchIndex& batch, int32_t m, int32_t n,
                            Real sum, Real a_scale, Real b_scale) {
  Real c = 0;
  if constexpr (Needs::kAddend) {
    if (problem.c.values.is_present()) c = problem.c.dequantized<Real>(batch, m, n);
  }
  return finish<Real>(problem, sum, static_cast<Real>(problem.alpha().real) * a_scale, b_scale, c,
                      load_or<Real>(0, problem.bias, batch, m, n));
}

// Evaluates the expression on one element of each product's Y, and stores its results.
template <class Needs, class Real, int kProducts>
FB_INLINE void write_evaluated(const Problem& problem, const BatchIndex& batch, int32_t m,
                               int32_t n, const Real (&ys)[kProducts]) {
  Real arguments[Needs::kArguments][1], results[Needs::kResults][1];
  for (int i = 0; i < kProducts; ++i) arguments[i][0] = ys[i];
  FB_UNROLL_ON_GPU
  for (int i = 0; i < lesser(problem.input_count, Needs::kArguments - kProducts); ++i) {
    const Input& input = problem.inputs[i];
    arguments[kProducts + i][0] = input.values.is_present() ? input.dequantized<Real>(batch, m, n)
                                                            : static_cast<Real>(input.number);
  }
  Needs::evaluate(problem, arguments, results);
  store_result<Needs>(problem.d, batch, m, n, results[0][0]);
  FB_UNROLL_ON_GPU
  for (int i = 0; i < lesser(problem.more_result_count, Needs::kResults - 1); ++i) {
    store_result<Needs>(problem.more_results[i], batch, m, n, results[1 + i][0]);
  }
}

template <class Real, class Needs>
FB_PER_FORMAT void write_rounded(const Problem& problem, const BatchIndex& batch, int32_t m,
                                 int32_t n, Complex<Real> sum, Real a_scale, Real b_scale) {
  if constexpr (Needs::kComplex) {
    if (problem.d.values.element.is_complex) {
      const Real scale = a_scale * b_scale;
      return write_linear<Real, Needs>(problem, batch, m, n,
                                       {sum.real * scale, sum.imaginary * scale});
    }
  }
  const Real y[] = {finished_sum<Real, Needs>(problem, batch, m, n, sum.real, a_scale, b_scale)};
  write_evaluated<Needs>(problem, batch, m, n, y);
}

// Returns the part of a row's scale that does not change along K.
FB_INLINE float scale_outside_sum(const Operand& operand, const BatchIndex& batch, int32_t row) {
  return operand.scales.column.is_constant() ? operand.scale(batch, row, 0) : 1.0f;
}

// Runs the epilogue for one element of a float result, given the scales that the sum still lacks.
template <class Real, class Needs = AnyNeeds>
FB_INLINE void write_scaled(const Problem& problem, const BatchIndex& batch, int32_t m, int32_t n,
                            Complex<Real> sum, float a_scale, float b_scale) {
  if constexpr (Needs::kDouble) {
    if (finishes_in_double(problem))
      return write_rounded<double, Needs>(problem, batch, m, n, cast<double>(sum), a_scale,
                                          b_scale);
  }
  if constexpr (Needs::kSingle)
    write_rounded<float, Needs>(problem, batch, m, n, cast<float>(sum), a_scale, b_scale);
}

// Runs the whole epilogue for one element. Real is int64_t, float or double. `unscaled` says that
// the sum is over centred() values, as an integer sum always is, so the scales have yet to be
// applied.
template <class Real, class Needs = AnyNeeds>
FB_INLINE void write_result(const Problem& problem, const BatchIndex& batch, int32_t m, int32_t n,
                            Complex<Real> sum, bool unscaled) {
  if constexpr (Needs::kWhole && static_cast<Real>(0.5) == 0) {
    if (stays_integer(problem)) return write_linear<int64_t, Needs>(problem, batch, m, n, sum);
  }
  const auto scale_of = [&](const Operand& operand, int32_t row) {
    return unscaled ? scale_outside_sum(operand, batch, row) : 1.0f;
  };
  const float a_scale = scale_of(problem.a, m), b_scale = scale_of(problem.b, n);
  write_scaled<Real, Needs>(problem, batch, m, n, sum, a_scale, b_scale);
}

}  // namespace fewbits::gemm
