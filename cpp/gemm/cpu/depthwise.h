// The depthwise kernel takes a gathered A with one channel and one filter in each group. No sum
// crosses channels, so lanes run along the groups, and the result is written as one matrix of
// pixels by groups.
#pragma once

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

bool suits_depthwise(const Problem& problem, Arithmetic arithmetic);
void multiply_depthwise(const Kernels& kernels, const Problem& problem, int threads);

// sums[pixel][c] = starts[c] + sum over taps of x[c] * weights[tap][c], in int32 or float32, where
// x lies at inputs[tap] + pixel * step. Signed bytes are read with 128 added.
struct DepthwiseSums {
  Storage storage;  // This is the type of the inputs.
  const uint8_t* const* inputs;
  int64_t step;
  int pixels, taps;
  int channels;  // There must be at least a vector of them.
  Rows<const int32_t> weights;
  const int32_t* starts;
  Rows<int32_t> sums;
};

FB_FOR_EACH_ISA(void add_taps(const DepthwiseSums& job))

}  // namespace fewbits::gemm::cpu
