// The general kernel takes every problem: any element types, layouts and schemes, complex ones too.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm::cpu {

// A tile starts a multiple of 8 rows and columns from the part's first element.
void multiply_general(const Problem& problem, const Part& part, int threads);

}  // namespace fewbits::gemm::cpu
