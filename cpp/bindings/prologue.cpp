// Gathers the tensors of a quantization that has a prologue, and checks that kernels stay in them.
#include "bindings/expression.h"
#include "bindings/quant_call.h"
#include "quant/prologue_backends.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Device;
using runtime::Tensor;

class PrologueCall {
 public:
  // The first argument is x. `results` are fresh, and lack the first one if that is converted.
  PrologueCall(const HostProgram& host, const py::tuple& arguments, const py::list& results)
      : x_(borrow(arguments[0], "x")) {
    const int stored = results.size(), count = host.program.result_count;
    require(int(arguments.size()) == host.argument_count && stored <= count && stored >= count - 1,
            "the tensors are not those of the prologue");
    require(x_.elements() > 0, "x has no elements");
    prologue.argument_count = host.argument_count;
    prologue.result_count = count;
    prologue.length = x_.rank() ? x_.shape.back() : 1;
    prologue.rows = x_.elements() / prologue.length;
    require(prologue.length <= Prologue::kLongestReducedRow || !reads_rows(host.program),
            "the rows are too long to reduce");
    read(0, x_);
    for (int i = 1; i < host.argument_count; ++i) {
      if (PyFloat_Check(arguments[i].ptr())) {
        prologue.arguments[i].number = static_cast<float>(arguments[i].cast<double>());
      } else {
        read(i, borrow(arguments[i], "one of the inputs"));
      }
    }
    merge_axes();
    for (int i = 0; i < stored; ++i) {
      const Tensor y = outline_of(results[i]);
      const FloatType type = float_type(y, "a result");
      prologue.results[count - stored + i] = {
          y.buffer("a result", device(), x_.elements() * bytes_of(type), 16), type};
    }
  }

  Device device() const { return x_.device; }
  int64_t elements() const { return prologue.rows * prologue.length; }

  // Says whether writing there would change an argument. A kernel may write an element where it has
  // just read it, so an argument that lies exactly as the floats of `written` do is safe.
  bool is_disturbed_by(const Tensor& written, bool holds_floats) const {
    const char* start = static_cast<const char*>(written.data);
    const char* end = start + written.elements() * written.element_bytes();
    for (int i = 0; i < prologue.argument_count; ++i) {
      const Tensor& x = tensors_[i];
      if (!x.data) continue;
      int64_t last = 0;
      for (int axis = 0; axis < x.rank(); ++axis) last += (x.shape[axis] - 1) * x.strides[axis];
      const char* first = static_cast<const char*>(x.data);
      const bool is_in_place = holds_floats && first == start && x.type == written.type &&
                               x.shape == written.shape && x.strides == written.strides;
      if (!is_in_place && first < end && start < first + (last + 1) * x.element_bytes())
        return true;
    }
    return false;
  }

  Prologue prologue{};

 private:
  void read(int index, Tensor tensor) {
    require(tensor.device == device(), "one of the inputs is not on the device of x");
    require(tensor.rank() <= x_.rank(), "one of the inputs has more axes than x");
    Prologue::Argument& argument = prologue.arguments[index];
    argument.data = tensor.data;
    argument.is_bool = tensor.type.code == dlpack::kBool;
    if (!argument.is_bool) argument.type = float_type(tensor, "each of the inputs");
    require(reinterpret_cast<uintptr_t>(tensor.data) % tensor.element_bytes() == 0,
            "x or one of the inputs is not aligned for its dtype");
    tensors_[index] = std::move(tensor);
    argument.column_stride = stride_of(index, 1);
  }

  // Returns an argument's stride, once it is broadcast, on the axis that is that far from the end.
  int64_t stride_of(int index, int from_end) const {
    const Tensor& tensor = tensors_[index];
    const int axis = tensor.rank() - from_end;
    if (axis < 0 || tensor.shape[axis] == 1) return 0;
    require(tensor.shape[axis] == x_.shape[x_.rank() - from_end],
            "one of the inputs does not broadcast to x");
    return tensor.strides[axis];
  }

  void merge_axes() {
    int32_t& axes = prologue.axes;
    for (int from_end = 2; from_end <= x_.rank(); ++from_end) {
      const int64_t size = x_.shape[x_.rank() - from_end];
      int64_t strides[Prologue::kMostArguments];
      bool continues = axes > 0;
      for (int i = 0; i < prologue.argument_count; ++i) {
        strides[i] = stride_of(i, from_end);
        continues = continues && strides[i] == prologue.arguments[i].strides[axes - 1] *
                                                   prologue.sizes[axes - 1];
      }
      if (size == 1) continue;
      if (continues) {
        prologue.sizes[axes - 1] *= size;
        continue;
      }
      require(axes < Prologue::kMostAxes, "the inputs have too many axes that do not merge");
      for (int i = 0; i < prologue.argument_count; ++i) {
        prologue.arguments[i].strides[axes] = strides[i];
      }
      prologue.sizes[axes++] = size;
    }
  }

  const Tensor x_;
  Tensor tensors_[Prologue::kMostArguments];
};

class HostPrologue {
 public:
  explicit HostPrologue(py::handle compiled)
      : host_(compiled), source_(field<std::string>(compiled, "source")) {
    require(host_.argument_count >= 1 && host_.argument_count <= Prologue::kMostArguments &&
                host_.program.result_count <= Prologue::kMostResults,
            "a prologue has too many arguments or results");
  }

  void evaluate(const py::tuple& arguments, const py::list& results, Recording recording) const {
    const PrologueCall call(host_, arguments, results);
    require(call.prologue.results[0].data, "the first result has no memory");
    run(call, nullptr, recording);
  }

  // These two return false, and do nothing, if the call needs more than one pass.
  bool quantize(const Recipe& recipe, const Blocking& blocking, const py::tuple& arguments,
                const py::list& others, const py::tuple& buffers, py::handle given, bool is_fresh,
                Recording recording) const {
    const PrologueCall call(host_, arguments, others);
    QuantCall operands(recipe, blocking, call.device());
    operands.use_packed(buffers, is_fresh, /*is_written=*/true);
    operands.use_given(given);
    for (py::handle buffer : buffers) {
      if (!is_fresh && !buffer.is_none() && call.is_disturbed_by(outline_of(buffer), false)) {
        return false;
      }
    }
    return convert(call, {Operation::kQuantize, recipe, operands.operands}, recording);
  }

  bool fake_quantize(const Recipe& recipe, const Blocking& blocking, const py::tuple& arguments,
                     const py::list& others, py::handle out, py::handle mask, py::handle given,
                     bool float_zero_points, bool is_fresh, Recording recording) const {
    const PrologueCall call(host_, arguments, others);
    const Tensor written = borrow_result(out, is_fresh);
    QuantCall operands(recipe, blocking, call.device());
    operands.write_to(written);
    operands.use_mask(mask);
    operands.use_given(given);
    operands.operands.float_zero_points = float_zero_points;
    if (!is_fresh && call.is_disturbed_by(written, true)) return false;
    return convert(call, {Operation::kFakeQuantize, recipe, operands.operands}, recording);
  }

 private:
  bool convert(const PrologueCall& call, const Conversion& conversion, Recording recording) const {
    require(conversion.operands.blocking.elements() == call.elements() &&
                !call.prologue.results[0].data,
            "the tensors do not have the sizes that were planned");
    const bool fuses = recording || call.device().is_cuda()
                           ? cuda::fuses(call.prologue, conversion)
                           : cpu::fuses(host_.program, call.prologue, conversion);
    if (fuses) run(call, &conversion, recording);
    return fuses;
  }

  void run(const PrologueCall& call, const Conversion* conversion, Recording recording) const {
    run_on(
        call.device(), recording, call.elements(),
        [&](runtime::Stream& stream) {
          cuda::run(host_.program, source_, call.prologue, conversion, stream);
        },
        [&](int threads) { cpu::run(host_.program, call.prologue, conversion, threads); });
  }

  const HostProgram host_;
  const std::string source_;
};

}  // namespace

void bind_prologue(py::module_& module) {
  const py::call_guard<runtime::DefaultFloats> floats;
  py::class_<HostPrologue>(module, "Prologue")
      .def(py::init<py::handle>(), "compiled"_a)
      .def("evaluate", &HostPrologue::evaluate, "arguments"_a, "results"_a, "recording"_a, floats)
      .def("quantize", &HostPrologue::quantize, "recipe"_a, "blocking"_a, "arguments"_a, "others"_a,
           "buffers"_a, "given"_a, "is_fresh"_a, "recording"_a, floats)
      .def("fake_quantize", &HostPrologue::fake_quantize, "recipe"_a, "blocking"_a, "arguments"_a,
           "others"_a, "out"_a, "mask"_a, "given"_a, "float_zero_points"_a, "is_fresh"_a,
           "recording"_a, floats);
  module.attr("MOST_PROLOGUE_ARGUMENTS") = Prologue::kMostArguments;
  module.attr("MOST_PROLOGUE_RESULTS") = Prologue::kMostResults;
  module.attr("MOST_PROLOGUE_AXES") = Prologue::kMostAxes + 1;
  module.attr("LONGEST_REDUCED_ROW") = Prologue::kLongestReducedRow;
}

}  // namespace fewbits::bindings
