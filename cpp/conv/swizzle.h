// This file lays out the tiles of a strided data gradient.
//
// Input pixels fall into stride_h x stride_w phases by ((h + pad_h) mod stride_h, (w + pad_w) mod
// stride_w). The pixels of a phase meet the same filter taps, so a tile that keeps to one phase can
// skip the others. Each phase gets the same number of tile rows, with the w part varying fastest.
// Blocks then take these tiles as they take any others (gemm/swizzle.h).
#pragma once

#include "conv/problem.h"
#include "gemm/swizzle.h"

namespace fewbits::conv {

// Generated source refers to a swizzle by one of these types, which tag() names.
template <int kWidestBand>
struct StridedDgradIdentitySwizzle : gemm::IdentitySwizzle<kWidestBand> {};

struct StridedDgradHorizontalSwizzle : gemm::HorizontalSwizzle {};

FB_INLINE constexpr int64_t phase_count(const Conv2dProblemSize& problem) {
  return int64_t{problem.stride_h} * problem.stride_w;
}

// Returns the GEMM size of the phase that has the most pixels.
FB_INLINE constexpr gemm::GemmCoord phase_problem_size(const Conv2dProblemSize& problem) {
  gemm::GemmCoord size = implicit_gemm_problem_size(Operator::kDgrad, problem);
  size.m = problem.N * ceil_div(int64_t{problem.H}, problem.stride_h) *
           ceil_div(int64_t{problem.W}, problem.stride_w);
  return size;
}

}  // namespace fewbits::conv
