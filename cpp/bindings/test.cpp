#include <pybind11/complex.h>

#include <cstring>

#include "bindings/exchange.h"
#include "bindings/fields.h"
#include "runtime/threads.h"
#include "test/conv.h"
#include "test/gemm.h"

namespace fewbits::bindings {
namespace {

using layout::TensorView;
using Complex = std::complex<double>;

// Runs the work without the GIL, and with subnormals kept whatever the caller has set.
void run_reference(const std::function<void()>& work) {
  const py::gil_scoped_release released;
  runtime::parallel_for(1, 1, [&](int64_t, int) { work(); });
}

test::Element<double> as_element(Complex number) { return {number.real(), number.imag()}; }

// Reads a fewbits.test._arithmetic.SumOptions.
test::SumOptions as_sum_options(py::handle options) {
  return {as_element(field<Complex>(options, "alpha")),
          as_element(field<Complex>(options, "beta")),
          as_element(field<Complex>(options, "initial_sum")),
          field<layout::Dtype>(options, "accumulator"),
          field<layout::ComplexTransform>(options, "transform_a"),
          field<layout::ComplexTransform>(options, "transform_b"),
          field<bool>(options, "saturate") ? layout::Excess::kSaturate : layout::Excess::kWrap};
}

// Hands GPU work to an object of the tests' emulator. Addresses cross as integers.
class EmulatedStream final : public runtime::Stream {
 public:
  explicit EmulatedStream(py::object emulator) : emulator_(std::move(emulator)) {}

  const runtime::Gpu& gpu() const override { return hopper_.gpu(); }
  void launch(const std::string& source, const runtime::LaunchShape& shape,
              void** arguments) override {
    emulator_.attr("launch")(source, shape.grid[0], shape.grid[1], shape.threads, shape.cluster[0],
                             shape.shared_bytes, reinterpret_cast<uintptr_t>(arguments));
  }
  void encode(const runtime::TensorMapShape& shape, void* data, runtime::TensorMap& map) override {
    const py::bytes bytes = emulator_.attr("encode")(
        reinterpret_cast<uintptr_t>(data), shape.element_bytes, shape.sizes, shape.byte_strides,
        shape.box, shape.swizzle_bytes, shape.walk);
    std::string_view(bytes).copy(reinterpret_cast<char*>(map.opaque), sizeof map.opaque);
  }
  void* scratch(int64_t bytes) override {
    return reinterpret_cast<void*>(emulator_.attr("scratch")(bytes).cast<uintptr_t>());
  }
  void zero(void* data, int64_t bytes) override { std::memset(data, 0, bytes); }

 private:
  py::object emulator_;
  RecordingStream hopper_;
};

}  // namespace

void bind_test(py::module_& module) {
  py::module_ bound = module.def_submodule("test");
  py::class_<EmulatedStream, runtime::Stream>(bound, "EmulatedStream")
      .def(py::init<py::object>(), "emulator"_a);
  bound.def(
      "copy",
      [](const TensorView& dest, const TensorView& src) {
        run_reference([&] { test::copy(dest, src); });
      },
      "dest"_a, "src"_a);
  bound.def(
      "gemm",
      [](const TensorView& a, const TensorView& b, const std::optional<TensorView>& c,
         const TensorView& d, py::handle described) {
        const test::SumOptions options = as_sum_options(described);
        run_reference([&] { test::gemm(a, b, c, d, options); });
      },
      "a"_a, "b"_a, "c"_a, "d"_a, "options"_a);
  bound.def(
      "conv2d",
      [](conv::Operator op, conv::Conv2dProblemSize problem, const TensorView& a,
         const TensorView& b, const std::optional<TensorView>& c, const TensorView& d,
         py::handle described) {
        const test::SumOptions options = as_sum_options(described);
        run_reference([&] { test::conv2d(op, problem, a, b, c, d, options); });
      },
      "operator"_a, "problem"_a, "a"_a, "b"_a, "c"_a, "d"_a, "options"_a);
}

}  // namespace fewbits::bindings
