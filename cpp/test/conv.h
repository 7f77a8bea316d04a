// This is the reference for a 2-D convolution and its gradients, in plain loops, for every type and
// 4-D layout.
#pragma once

#include "conv/problem.h"
#include "test/products.h"

namespace fewbits::test {

// `problem` must be valid. Products are added in the rising k of the implicit GEMM, and those with
// the padding are left out.
void conv2d(conv::Operator op, const conv::Conv2dProblemSize& problem, const layout::TensorView& a,
            const layout::TensorView& b, const std::optional<layout::TensorView>& c,
            const layout::TensorView& d, const SumOptions& options);

}  // namespace fewbits::test
