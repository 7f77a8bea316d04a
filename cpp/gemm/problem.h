// One GEMM call, for any device:
//
//   D[m, n] = activation(alpha * sum over k of A[m, k] B[n, k] + beta * C[m, n] + bias[m, n])
//
// B is held as (N, K), like a layer's weight, so that both operands have K as their column axis.
// python/fewbits/_ops/problem.py fills this in, and the binding checks that every index within the
// extents lies in memory on the right device. A kernel may read nothing else.
#pragma once

#include "gemm/gather.h"
#include "gemm/matrix.h"

namespace fewbits::gemm {

// Element (i, j) stands for (values - zero_points) * (global_scale * scales), each read at (i, j):
// the axes of the scales and zero points know their blocks. A plain tensor has only `values`.
struct Operand {
  Matrix values;
  Matrix scales;              // a float storage, or kCodes
  Matrix zero_points;         // float32, or an integer as wide as the values
  const float* global_scale;  // null without one

  FB_INLINE float scale(const BatchIndex& batch, int32_t i, int32_t j) const {
    const float inner = load_or(1.0f, scales, batch, i, j);
    return global_scale ? *global_scale * inner : inner;
  }

  // Before scaling. Real is an integer type only where the values and zero points are integers.
  template <class Real>
  FB_INLINE Real centred(const BatchIndex& batch, int32_t i, int32_t j) const {
    const Real value = load<Real>(values, values.offset(batch, i, j));
    return zero_points.is_present() ? value - load_or<Real>(0, zero_points, batch, i, j) : value;
  }

  template <class Real>
  FB_INLINE Real dequantized(const BatchIndex& batch, int32_t i, int32_t j) const {
    return centred<Real>(batch, i, j) * scale(batch, i, j);
  }
};

// How a general kernel adds up products. A tuned one may do anything that is as exact.
enum class Sum : int32_t {
  // Exactly, in 64 bits, over centred(). Values and zero points are integers, and no scale changes
  // along K, so the two scales are left to the epilogue.
  kInteger,
  // Over dequantized().
  kFloat32,
  kFloat64,
};

// A simulated running sum, which replaces the one above: see accumulate.h. `Problem::sum` is then
// kFloat64 where float32 cannot hold a term, the rounded sum or the result, and else kFloat32.
struct Accumulator {
  const numeric::Codec* codec;  // null without one
  int32_t chunk;
  int32_t digits;        // the rounding changes only at numbers of up to digits + 1 binary digits
  const uint64_t* seed;  // for stochastic rounding
};

enum class Activation : int32_t { kNone, kRelu, kRelu6, kGelu, kGeluTanh, kSilu, kSigmoid, kTanh };

template <class Real>
struct Complex {
  Real real, imaginary;
};

// Rows [first_row, end_row) of A, C and D, with one matrix of each batch.
struct Part {
  BatchIndex batch;
  int32_t first_row, end_row;
};

struct Problem {
  int32_t m, n, k;                  // k may be 0; no kernel is called with an empty result
  int32_t batch_shape[kBatchAxes];  // unused axes come first, and are 1

  // Grouped mode, else null. Entry g of the last batch axis takes only the rows from the end of
  // group g - 1 to group_ends[g]; A, C and D have a batch stride of 0. The ends are device memory
  // that nobody has checked: use part(). Rows after the last group are left as they are.
  const int32_t* group_ends;

  Operand a, b;
  // In a convolution, one of A and B is gathered. Its values then have constant rows and columns,
  // and are read with gathered_term(). Its scales and zero points are matrices as usual.
  Gather gather;
  Operand c;    // absent where beta is 0. It may be D's own memory, in D's layout
  Matrix bias;  // constant along its rows
  // Quantized where its values have a codec; its scales and zero points are then inputs. Otherwise
  // floats, or integers rounded to nearest even and saturated.
  Operand d;
  bool zero_point_after;  // D's codes are round(y / s) + z, not round(y / s + z)

  Sum sum;
  Accumulator accumulator;
  bool is_complex;  // A, B or C is. Then so is D, and there is no activation
  Complex<double> alpha, beta;
  Activation activation;

  FB_INLINE int32_t parts() const { return batch_shape[0] * batch_shape[1] * batch_shape[2]; }

  // Element (row, k) of the gathered operand: centred for an integer Real, else dequantized.
  // Padding is a real zero, whatever the zero point.
  template <class Real>
  FB_INLINE Real gathered_term(const BatchIndex& batch, int32_t row, int32_t k) const {
    return gathered_term<Real>(gather.operand == Gathered::kA ? a : b, batch, row, k);
  }

  // A GPU kernel names the operand: a choice between two would put the problem on its stack.
  template <class Real>
  FB_INLINE Real gathered_term(const Operand& operand, const BatchIndex& batch, int32_t row,
                               int32_t k) const {
    return gathered_term_at<Real>(operand, batch, row, k,
                                  gather.offset(row, k, operand.values.element.bits));
  }

  // The same, given what Gather::offset says.
  template <class Real>
  FB_INLINE Real gathered_term_at(const Operand& operand, const BatchIndex& batch, int32_t row,
                                  int32_t k, int64_t bit) const {
    if (bit == kPadding) return 0;
    const Real centred = load<Real>(operand.values, operand.values.offset(batch, 0, 0) + bit) -
                         load_or<Real>(0, operand.zero_points, batch, row, k);
    if constexpr (static_cast<Real>(0.5) == 0) {
      return centred;
    } else {
      return centred * operand.scale(batch, row, k);
    }
  }

  // Parts are taken in order: `previous_end` is the end_row of the one before, 0 for the first.
  // Only groups need it. They may be empty, and never overlap.
  FB_INLINE Part part(int32_t index, int32_t previous_end) const {
    if (group_ends) {
      return {{{0, 0, index}}, previous_end, lesser(greater(group_ends[index], previous_end), m)};
    }
    const int32_t outer = index / batch_shape[2];
    return {{{outer / batch_shape[1], outer % batch_shape[1], index % batch_shape[2]}}, 0, m};
  }
};

}  // namespace fewbits::gemm
