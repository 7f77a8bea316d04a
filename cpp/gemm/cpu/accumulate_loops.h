// This file declares the loops of a simulated accumulator, which are built for each instruction
// set.
#pragma once

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

inline constexpr int kAccumulatedColumns = 128;

// This is a block of sums and the slice of K to add to them. Every row has room for whole vectors.
template <class Real>
struct AccumulatedSlice {
  const Problem& problem;
  Window block;  // This is a window of D.
  int32_t first_k, depth;
  Rows<const Real> a;  // [row][k]
  Rows<const Real> b;  // [k][column]
  Rows<Real> sums;
};

struct AccumulateLoops {
  // This serves chunks of one product in a format of few digits. It is null without a fused
  // multiply-add.
  void (*in_floats)(const AccumulatedSlice<float>&);
  // `partials` holds the sums of the chunk that is under way.
  void (*in_doubles)(const AccumulatedSlice<double>&, Rows<double> partials);
};

FB_FOR_EACH_ISA(extern const AccumulateLoops kAccumulateLoops)

}  // namespace fewbits::gemm::cpu
