// The direct kernel takes grouped and depthwise convolutions, whose groups are too narrow for
// panels. Its lanes run along the filters of all the groups, and the result is written as one
// matrix.
#pragma once

#include "gemm/cpu/phase.h"

namespace fewbits::gemm::cpu {

// Returns whether it is a convolution whose groups would fill little of a panel.
bool has_narrow_groups(const Problem& problem);
bool suits_direct(const Problem& problem, Arithmetic arithmetic);
// The gather has no divisor. If there is a phase, the problem is its own.
void multiply_direct(const Kernels& kernels, const Problem& problem, const Phase* phase,
                     int threads);

}  // namespace fewbits::gemm::cpu
