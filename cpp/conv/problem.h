// This file describes the sizes of a 2-D convolution, and the implicit GEMM of each of its
// operators. Nothing here checks its arguments: conv/problem_host.h does, for the host.
#pragma once

#include "gemm/coord.h"

namespace fewbits::conv {

// These compute the output, the gradient of the input, and the gradient of the filter.
enum class Operator : int32_t { kFprop, kDgrad, kWgrad };

// kConvolution mirrors the filter along both spatial axes.
enum class Mode : int32_t { kCrossCorrelation, kConvolution };

enum class IteratorAlgorithm : int32_t { kAnalytic, kOptimized, kFixedChannels, kFewChannels };
enum class StrideSupport : int32_t { kStrided, kUnity };
enum class SplitKMode : int32_t { kNoSplit, kSerial, kParallel };

enum class Tensor : int32_t { kActivation, kFilter, kOutput };

// Operand c is both the source and the result.
struct Operands {
  Tensor a, b, c;
};

FB_INLINE constexpr Operands operands_of(Operator op) {
  if (op == Operator::kFprop) return {Tensor::kActivation, Tensor::kFilter, Tensor::kOutput};
  if (op == Operator::kDgrad) return {Tensor::kOutput, Tensor::kFilter, Tensor::kActivation};
  return {Tensor::kOutput, Tensor::kActivation, Tensor::kFilter};
}

struct Extent {
  int64_t n, h, w, c;
};

// An Axis describes either the rows or the columns of a problem.
struct Axis {
  int64_t input, taps, pad, stride, dilation;
  Mode mode;

  FB_INLINE constexpr int64_t padded_input() const { return input + 2 * pad; }
  FB_INLINE constexpr int64_t filter_span() const { return dilation * (taps - 1) + 1; }
  FB_INLINE constexpr int64_t output() const {
    return (padded_input() - filter_span()) / stride + 1;
  }

  // Returns the input position that a filter tap reads for an output position. Positions outside
  // [0, input) are padding.
  FB_INLINE constexpr int64_t input_at(int64_t position, int64_t tap) const {
    return position * stride - pad + (mode == Mode::kConvolution ? taps - 1 - tap : tap) * dilation;
  }
};

// C and K count all groups together. P and Q are derived, so that they cannot go stale.
struct Conv2dProblemSize {
  int32_t N = 1, H = 1, W = 1, C = 1;
  int32_t K = 1, R = 1, S = 1;
  int32_t pad_h = 0, pad_w = 0;
  int32_t stride_h = 1, stride_w = 1;
  int32_t dilation_h = 1, dilation_w = 1;
  Mode mode = Mode::kCrossCorrelation;
  int32_t split_k_slices = 1;
  int32_t groups = 1;

  FB_INLINE constexpr Axis rows() const { return {H, R, pad_h, stride_h, dilation_h, mode}; }
  FB_INLINE constexpr Axis columns() const { return {W, S, pad_w, stride_w, dilation_w, mode}; }
  FB_INLINE constexpr int64_t P() const { return rows().output(); }
  FB_INLINE constexpr int64_t Q() const { return columns().output(); }

  FB_INLINE constexpr Extent extent(Tensor tensor) const {
    if (tensor == Tensor::kActivation) return {N, H, W, C};
    if (tensor == Tensor::kFilter) return {K, R, S, C / groups};
    return {N, P(), Q(), K};
  }
};

FB_INLINE constexpr gemm::GemmCoord implicit_gemm_problem_size(Operator op,
                                                               const Conv2dProblemSize& problem) {
  const int64_t images = problem.N, taps = int64_t{problem.R} * problem.S;
  const int64_t outputs = images * problem.P() * problem.Q();
  const int64_t filter_size = taps * (problem.C / problem.groups);
  if (op == Operator::kFprop) return {outputs, problem.K, filter_size};
  if (op == Operator::kWgrad) return {problem.K, filter_size, outputs};
  return {images * problem.H * problem.W, problem.C, taps * (problem.K / problem.groups)};
}

}  // namespace fewbits::conv
