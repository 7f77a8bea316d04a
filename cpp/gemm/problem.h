// Describes one GEMM call, for any device:
//
//   Y[m, n] = alpha * sum over k of A[m, k] B[n, k] + beta * C[m, n] + bias[m, n]
//   D[m, n], and any further results = expression(Y[m, n], inputs[m, n])
//
// B is held as (N, K), like a layer's weight, so that both operands have K as their column axis.
// python/fewbits/_ops/problem.py fills this in, and the binding checks that every index within the
// extents lies in memory on the right device. A kernel may read nothing else.
#pragma once

#include "expression/operations.h"
#include "gemm/gather.h"
#include "gemm/matrix.h"
#include "quant/operands.h"

namespace fewbits::gemm {

// Element (i, j) stands for (values - zero_points) * (global_scale * scales), each read at (i, j):
// the axes of the scales and zero points know their blocks. A plain tensor has only `values`.
struct Operand {
  Matrix values;
  Matrix scales;              // Its storage is a float type, or kCodes.
  Matrix zero_points;         // They are float32, or integers as wide as the values.
  const float* global_scale;  // It is null if there is none.

  FB_INLINE float scale(const BatchIndex& batch, int32_t i, int32_t j) const {
    const float inner = load_or(1.0f, scales, batch, i, j);
    return global_scale ? *global_scale * inner : inner;
  }

  // Returns the element before it is scaled. Real may be an integer type only if the values and
  // the zero points are integers.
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

// An input of the expression is an operand, or else this number.
struct Input : Operand {
  double number;
};

// A result is quantized if its values have a codec. Otherwise it holds floats, or integers that are
// rounded to nearest even and saturated. Its scales and zero points are read, unless the kernel
// derives the scales (tile_epilogue.cuh).
struct Result : Operand {
  bool zero_point_after;  // The codes are round(y / s) + z, not round(y / s + z).
  int32_t padding_bytes;  // This many lie between the scales and the global scale.
};

inline constexpr int kUpperLevels = 2, kBiasLevels = 3;

// A and B may have nested levels too. Each array goes from fine blocks to coarse ones, and its
// absent matrices come last. The levels of scales multiply, as do those of the bias, which is
// added.
struct Factor : Operand {
  Matrix upper_scales[kUpperLevels];
  Matrix biases[kBiasLevels];

  FB_INLINE bool is_nested() const {
    return upper_scales[0].is_present() || biases[0].is_present();
  }

  template <class Real>
  FB_INLINE Real dequantized(const BatchIndex& batch, int32_t i, int32_t j) const {
    if (!is_nested()) return Operand::dequantized<Real>(batch, i, j);
    const float above = product_of(upper_scales, global_scale ? *global_scale : 1.0f, batch, i, j);
    const Real scaled = centred<Real>(batch, i, j) * (above * load_or(1.0f, scales, batch, i, j));
    return biases[0].is_present() ? scaled + product_of(biases, 1.0f, batch, i, j) : scaled;
  }

 private:
  template <int kCount>
  static FB_INLINE float product_of(const Matrix (&levels)[kCount], float top,
                                    const BatchIndex& batch, int32_t i, int32_t j) {
    FB_UNROLL
    for (int level = kCount - 1; level >= 0; --level)
      top *= load_or(1.0f, levels[level], batch, i, j);
    return top;
  }
};

// Says how a general kernel adds up products. A tuned one may do anything that is as exact.
enum class Sum : int32_t {
  // The products of centred() are added exactly, in 64 bits. Values and zero points are integers,
  // and no scale changes along K, so the two scales are left to the epilogue.
  kInteger,
  // These two add the products of dequantized().
  kFloat32,
  kFloat64,
};

// These three describe the instruction of a simulated tensor core (tensor_core_sum.h).
enum class Vendor : int8_t { kNone, kNvidia, kAmd };
// The instruction takes each element's code, or else its dequantized value in one of these types.
enum class Intake : int8_t { kCodes, kFloat16, kBfloat16, kTfloat32 };
enum class Scales : int8_t {
  kNone,
  kAfter,     // The epilogue applies them.
  kInside,    // The instruction does, but for the global scales.
  kPromoted,  // After each `period` products, the sum is scaled, added to a total and cleared.
};

struct TensorCoreSum {
  Vendor vendor;
  Intake intake;
  Scales scales;
  int32_t period;
  int8_t group;            // This many products are summed exactly, and make one term.
  int8_t fraction;         // A term keeps this many bits below the largest exponent.
  int8_t mantissa;         // The running sum keeps this many.
  int16_t least_exponent;  // A running sum of zero counts as having this one.
  int16_t min_exponent_a, min_exponent_b;  // These are of their normal numbers.

  FB_INLINE constexpr bool is_half() const { return mantissa == 10; }
  FB_INLINE constexpr int sum_min_exponent() const { return is_half() ? -14 : -126; }
};

// Describes a simulated running sum (accumulate.h), which replaces the one above. `Problem::sum` is
// then kFloat64 where float32 cannot hold a term, the rounded sum or the result, and else kFloat32.
struct Accumulator {
  const numeric::Codec* codec;  // It is null if there is none.
  int32_t chunk;
  int32_t digits;             // The rounding changes only at numbers of up to digits + 1 bits.
  const uint64_t* seed;       // Only stochastic rounding reads it.
  TensorCoreSum tensor_core;  // If it has a vendor, each chunk is one of its instructions.
};

// Says what the expression is. Kernels can fold a lone ReLU into their roundings, and keep integers
// exact through it.
enum class Function : int32_t { kIdentity, kRelu, kOther };

inline constexpr int kMostArguments = 16, kMostResults = 8;

// On a GPU, several products of one A may share a launch. Each has these of its own, and the
// problem's formats and strides of B and of the bias.
struct Sibling {
  uint8_t *values, *scales, *zero_points, *upper_scales[kUpperLevels], *biases[kBiasLevels];
  const float* global_scale;
  uint8_t* bias;
  int32_t n;
  Result d;
};

template <class Real>
struct Complex {
  Real real, imaginary;
};

// Names rows [first_row, end_row) of A, C and D, with one matrix of each batch.
struct Part {
  BatchIndex batch;
  int32_t first_row, end_row;
};

// Names a group that has rows. An index of -1 ends a list of them.
struct alignas(16) Group {
  int32_t index, first_row, end_row;
};

// Names the terms from `first` to before `end`, along K.
struct Depth {
  int32_t first, end;
};

// The part of a product that one launch on a GPU computes. A product is cut into pieces where its
// staged operands would not fit in the scratch memory.
struct Piece {
  int32_t first_part, end_part, first_m, end_m, first_n, end_n, first_k, end_k;
  int32_t slices;    // Its K is split among this many blocks.
  int32_t stretch;   // A block of the decoding GEMV takes this many tiles along N as one.
  int32_t term;      // It multiplies this pair of the operands' digits.
  bool adds;         // Its sums are added to those that are in the workspace.
  bool is_streamed;  // Its blocks take equal shares of steps, and not of tiles (stream-K).
};

struct Problem {
  int32_t m, n, k;                  // k may be 0. No kernel is called with an empty result.
  int32_t batch_shape[kBatchAxes];  // Unused axes come first, and are 1.

  // It is null except in grouped mode. Entry g of the last batch axis takes only the rows from the
  // end of group g - 1 to group_ends[g]; A, C and D have a batch stride of 0. The ends are device
  // memory that nobody has checked: use part(). Rows after the last group are left as they are.
  const int32_t* group_ends;
  Group* groups;  // On a GPU, list_groups.cuh writes this list first.
  // It is null unless the groups lie along K. Entry g of the last batch axis then adds up only the
  // terms from the end of group g - 1 to depth_ends[g], and A and B have a batch stride of 0. These
  // ends are unchecked too: use depth_of().
  const int32_t* depth_ends;
  Piece piece;

  Factor a, b;
  // In a convolution, one of A and B is gathered. Its values then have constant rows and columns,
  // and are read with gathered_term(). Its scales and zero points are matrices as usual, and it has
  // no nested levels.
  Gather gather;
  Operand c;    // It is absent where beta is 0. It may be D's own memory, in D's layout.
  Matrix bias;  // It is constant along its rows.
  Result d;

  Sum sum;
  Accumulator accumulator;
  bool is_complex;  // If A, B or C is complex, so is D, and there is no expression.
  Complex<double> given_alpha, beta;
  const float* stored_alpha;  // If it is not null, it replaces `given_alpha`.

  Function function;
  const expression::Program* program;  // A GPU kernel has it as source instead.
  int32_t input_count, more_result_count, sibling_count;
  const Input* inputs;
  const Result* more_results;
  const Sibling* siblings;    // If there are any, the first is this problem itself.
  quant::Given given_global;  // It is the global scale of any result whose scales are derived.

  FB_INLINE Complex<double> alpha() const {
    return stored_alpha ? Complex<double>{*stored_alpha, 0} : given_alpha;
  }

  FB_INLINE constexpr int32_t parts() const {
    return batch_shape[0] * batch_shape[1] * batch_shape[2];
  }

  FB_INLINE constexpr Piece whole() const {
    return {0, parts(), 0, m, 0, n, 0, k, piece.slices, piece.stretch, 0, false, piece.is_streamed};
  }

  // Returns element (row, k) of the gathered operand, centred for an integer Real and else
  // dequantized. Padding is a real zero, whatever the zero point.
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

  // This does the same, given what Gather::offset returned.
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

  FB_INLINE Depth depth_of(const BatchIndex& batch) const {
    if (!depth_ends) return {0, k};
    const int32_t group = batch.at[2];
    const int32_t first = group ? lesser(greater(depth_ends[group - 1], 0), k) : 0;
    return {first, lesser(greater(depth_ends[group], first), k)};
  }

  // Parts are taken in order: `previous_end` is the end_row of the one before, 0 for the first.
  // Only groups need it. They may be empty, and never overlap.
  FB_INLINE Part part(int32_t index, int32_t previous_end) const {
    if (group_ends) {
      return {{{0, 0, index}}, previous_end, lesser(greater(group_ends[index], previous_end), m)};
    }
    const int32_t outer = index / batch_shape[2];
    // A GPU's compiler must see that an unused axis has the index 0, or every offset would divide.
    const int32_t outermost = batch_shape[0] == 1 ? 0 : outer / batch_shape[1];
    return {{{outermost, outer % batch_shape[1], index % batch_shape[2]}}, 0, m};
  }
};

// Returns what a problem has of its own among its siblings.
FB_INLINE Sibling as_sibling(const Problem& problem) {
  const Factor& b = problem.b;
  Sibling own{b.values.data,  b.scales.data,     b.zero_points.data, {},       {},
              b.global_scale, problem.bias.data, problem.n,          problem.d};
  for (int i = 0; i < kUpperLevels; ++i) own.upper_scales[i] = b.upper_scales[i].data;
  for (int i = 0; i < kBiasLevels; ++i) own.biases[i] = b.biases[i].data;
  return own;
}

}  // namespace fewbits::gemm
