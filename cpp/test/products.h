// Every reference shares this arithmetic: D = alpha * (sums of products of A and B) + beta * C.
#pragma once

#include <functional>
#include <optional>

#include "test/elements.h"

namespace fewbits::test {

struct SumOptions {
  Element<double> alpha, beta;
  Element<double> initial_sum;
  // This must be a real type. Each product is rounded to it, or wrapped, and so is each sum.
  layout::Dtype accumulator;
  layout::ComplexTransform transform_a, transform_b;
  layout::Excess excess;  // This says what happens to a result outside D's range.
};

// A run is a sequence of evenly spaced elements of a view, numbered in the order of for_each_coord.
struct Run {
  int64_t first, step;

  int64_t operator[](int64_t index) const { return first + index * step; }
};

// Adds a[i] * b[i] to sum[i] for each i below `count`.
using AddProducts = std::function<void(int64_t count, Run sum, Run a, Run b)>;

// A walk lists every product, in the order in which they are to be added.
using Walk = std::function<void(const AddProducts&)>;

// C has D's extent, and is absent where beta is 0. The last step is exact where all that enters it
// is an integer, and in double otherwise; then it is rounded once, to nearest with ties to even.
// `name` is the caller's, for errors.
void sum_products(const char* name, const layout::TensorView& a, const layout::TensorView& b,
                  const std::optional<layout::TensorView>& c, const layout::TensorView& d,
                  const SumOptions& options, const Walk& walk);

}  // namespace fewbits::test
