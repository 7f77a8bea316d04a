#include "test/gemm.h"

namespace fewbits::test {

using namespace layout;

void gemm(const TensorView& a, const TensorView& b, const std::optional<TensorView>& c,
          const TensorView& d, const SumOptions& options) {
  require(a.extent().rank() == 2 && b.extent().rank() == 2 && a.extent()[1] == b.extent()[0] &&
              d.extent() == Coord{a.extent()[0], b.extent()[1]} &&
              (!c || c->extent() == d.extent()),
          "gemm: the extents of A, B, C and D do not make a product");
  const int64_t rows = a.extent()[0], depth = a.extent()[1], columns = b.extent()[1];
  sum_products("gemm", a, b, c, d, options, [&](const AddProducts& add) {
    for (int64_t m = 0; m < rows; ++m) {
      for (int64_t k = 0; k < depth; ++k)
        add(columns, {m * columns, 1}, {m * depth + k, 0}, {k * columns, 1});
    }
  });
}

}  // namespace fewbits::test
