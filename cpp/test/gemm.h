// D = alpha * A B + beta * C, in three plain loops, for every element type and matrix layout.
#pragma once

#include <optional>

#include "test/elements.h"

namespace fewbits::test {

struct GemmOptions {
  Element<double> alpha, beta;
  Element<double> initial_sum;
  // A real type. Each product is rounded to it, or wrapped, and so is each sum, in rising k.
  layout::Dtype accumulator;
  layout::ComplexTransform transform_a, transform_b;
  layout::Excess excess;  // of D
};

// C is absent where beta is 0. The last step is exact where all that enters it is an integer, and
// in double otherwise; then it is rounded once, to nearest with ties to even.
void gemm(const layout::TensorView& a, const layout::TensorView& b,
          const std::optional<layout::TensorView>& c, const layout::TensorView& d,
          const GemmOptions& options);

}  // namespace fewbits::test
