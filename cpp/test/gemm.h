// This is the reference for D = alpha * A B + beta * C, in three plain loops, for every element
// type and matrix layout.
#pragma once

#include "test/products.h"

namespace fewbits::test {

// Products are added in rising k.
void gemm(const layout::TensorView& a, const layout::TensorView& b,
          const std::optional<layout::TensorView>& c, const layout::TensorView& d,
          const SumOptions& options);

}  // namespace fewbits::test
