#include <pybind11/complex.h>

#include "bindings/bindings.h"
#include "runtime/threads.h"
#include "test/gemm.h"

namespace fewbits::bindings {
namespace {

using layout::TensorView;
using Complex = std::complex<double>;

// Without the GIL, and with subnormals kept whatever the caller has set.
void run_reference(const std::function<void()>& work) {
  const py::gil_scoped_release released;
  runtime::parallel_for(1, 1, [&](int64_t, int) { work(); });
}

test::Element<double> as_element(Complex number) { return {number.real(), number.imag()}; }

}  // namespace

void bind_test(py::module_& module) {
  py::module_ bound = module.def_submodule("test");
  bound.def(
      "copy",
      [](const TensorView& dest, const TensorView& src) {
        run_reference([&] { test::copy(dest, src); });
      },
      "dest"_a, "src"_a);
  bound.def(
      "equals",
      [](const TensorView& first, const TensorView& second) {
        bool are_equal;
        run_reference([&] { are_equal = test::equals(first, second); });
        return are_equal;
      },
      "first"_a, "second"_a);
  bound.def_submodule("gemm").def(
      "gemm",
      [](const TensorView& a, const TensorView& b, const std::optional<TensorView>& c,
         const TensorView& d, Complex alpha, Complex beta, Complex initial_sum,
         layout::Dtype accumulator, layout::ComplexTransform transform_a,
         layout::ComplexTransform transform_b, bool saturate) {
        const test::GemmOptions options{
            as_element(alpha),
            as_element(beta),
            as_element(initial_sum),
            accumulator,
            transform_a,
            transform_b,
            saturate ? layout::Excess::kSaturate : layout::Excess::kWrap};
        run_reference([&] { test::gemm(a, b, c, d, options); });
      },
      "a"_a, "b"_a, "c"_a, "d"_a, "alpha"_a, "beta"_a, "initial_sum"_a, "accumulator"_a,
      "transform_a"_a, "transform_b"_a, "saturate"_a);
}

}  // namespace fewbits::bindings
