#include <pybind11/complex.h>

#include "bindings/bindings.h"
#include "runtime/threads.h"
#include "test/conv.h"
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

layout::Excess as_excess(bool saturate) {
  return saturate ? layout::Excess::kSaturate : layout::Excess::kWrap;
}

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
        const test::SumOptions options{
            as_element(alpha), as_element(beta), as_element(initial_sum), accumulator,
            transform_a,       transform_b,      as_excess(saturate)};
        run_reference([&] { test::gemm(a, b, c, d, options); });
      },
      "a"_a, "b"_a, "c"_a, "d"_a, "alpha"_a, "beta"_a, "initial_sum"_a, "accumulator"_a,
      "transform_a"_a, "transform_b"_a, "saturate"_a);
  bound.def(
      "conv2d",
      [](conv::Operator op, conv::Conv2dProblemSize problem, const TensorView& a,
         const TensorView& b, const std::optional<TensorView>& c, const TensorView& d,
         Complex alpha, Complex beta, layout::Dtype accumulator, bool saturate) {
        constexpr auto kAsItIs = layout::ComplexTransform::kNone;
        const test::SumOptions options{as_element(alpha),  as_element(beta), {},
                                       accumulator,        kAsItIs,          kAsItIs,
                                       as_excess(saturate)};
        run_reference([&] { test::conv2d(op, problem, a, b, c, d, options); });
      },
      "operator"_a, "problem"_a, "a"_a, "b"_a, "c"_a, "d"_a, "alpha"_a, "beta"_a, "accumulator"_a,
      "saturate"_a);
}

}  // namespace fewbits::bindings
