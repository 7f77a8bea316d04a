// Gathers the tensors of a call on activations, and checks that the kernels stay inside them.
#include "quant/activations.h"

#include <array>

#include "bindings/expression.h"
#include "bindings/quant_call.h"
#include "quant/cuda/activation_arguments.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Device;

Device device_of(py::handle described) {
  return outline_of(field<py::object>(field<py::object>(described, "buffers"), "codes")).device;
}

// `described` is a Described of python/fewbits/_quant/activations.py. If numbers are given, the
// buffers are fresh and are to hold them.
Activation activation_of(py::handle described, Device device, py::handle given = Py_None) {
  const auto& recipe = field<py::object>(described, "recipe").cast<const Recipe&>();
  const auto blocking = field<Blocking>(described, "blocking");
  const Codec& element = recipe.element->codec;
  const Scaling& scaling = recipe.scaling;
  int cut_axes = 0;
  for (int axis = 0; axis < 3; ++axis) {
    if (blocking.grid[axis] > 1) cut_axes += blocking.sizes[axis] % blocking.block[axis] ? 2 : 1;
  }
  require(element.bits == 8 && element.fraction == 0 && element.kind <= Kind::kInteger &&
              element.rounding == Rounding::kNearestEven &&
              element.overflow == Overflow::kSaturate && cut_axes <= 1 && !scaling.has_global &&
              (!scaling.is_scaled || scaling.format.bits == 32),
          "an activation must have 8-bit codes, and float32 scales for the tensor or its channels");
  QuantCall call(recipe, blocking, device);
  call.use_packed(field<py::object>(described, "buffers"), !given.is_none(), !given.is_none());
  if (!given.is_none()) call.use_given(given);
  return {&recipe, call.operands};
}

void write_floats_to(py::handle out, Device device, int64_t count, Operands& operands) {
  const runtime::Tensor y = outline_of(out);
  operands.output_type = float_type(y, "the result");
  require(operands.output_type != FloatType::kFloat64, "the result cannot be float64");
  operands.output = y.buffer("the result", device, count * bytes_of(operands.output_type), 16);
}

class HostRecoding {
 public:
  explicit HostRecoding(py::handle compiled)
      : host_(compiled), source_(field<std::string>(compiled, "source")) {
    require(host_.argument_count >= 1 &&
                host_.argument_count <= cuda::RecodingArguments::kMostArguments &&
                host_.program.result_count == 1 && !reads_rows(host_.program),
            "the expression must be elementwise, with a few arguments and one result");
  }

  // With no `given`, the result has its scales already.
  void to_codes(const py::list& arguments, py::handle result, py::handle given,
                Recording recording) const {
    const Device device = device_of(result);
    run(arguments, activation_of(result, device, given), device, recording);
  }

  void to_floats(const py::list& arguments, py::handle out, Recording recording) const {
    const Device device = outline_of(out).device;
    Activation result{};
    result.operands.blocking = field<Blocking>(arguments[0], "blocking");
    write_floats_to(out, device, result.operands.blocking.elements(), result.operands);
    run(arguments, result, device, recording);
  }

 private:
  void run(const py::list& arguments, const Activation& result, Device device,
           Recording recording) const {
    const int64_t elements = result.operands.blocking.elements();
    require(int(arguments.size()) == host_.argument_count && elements > 0,
            "the tensors are not those of the expression");
    Recoding recoding{{}, result};
    for (py::handle each : arguments) {
      recoding.arguments.push_back(activation_of(each, device));
      require(recoding.arguments.back().operands.blocking.elements() == elements,
              "the tensors differ in size");
    }
    const bool stores_scales = result.operands.given_scale.is_present;
    run_on(
        device, recording, elements,
        [&](runtime::Stream& stream) {
          if (stores_scales) cuda::store_scales(*result.recipe, result.operands, stream);
          cuda::recode(source_, recoding, stream);
        },
        [&](int threads) {
          if (stores_scales) cpu::store_scales(*result.recipe, result.operands);
          cpu::recode(host_.program, recoding, threads);
        });
  }

  const HostProgram host_;
  const std::string source_;
};

using Three = std::array<int32_t, 3>;

Pooling make_pooling(int64_t outer, int64_t inner, Three sizes, Three pooled_sizes, Three taps,
                     Three strides, Three paddings, Three dilations, bool averages,
                     bool counts_padding, float divisor) {
  Pooling pooling{outer, inner, {}, {}, {}, averages, counts_padding, divisor};
  require(outer > 0 && inner > 0, "a pooling needs elements");
  for (int axis = 0; axis < 3; ++axis) {
    const Slide slide{taps[axis], strides[axis], paddings[axis], dilations[axis]};
    const int64_t reach = int64_t{pooled_sizes[axis]} * slide.stride + sizes[axis] +
                          int64_t{slide.taps} * slide.dilation + slide.padding;
    require(sizes[axis] > 0 && pooled_sizes[axis] > 0 && slide.taps >= 0 && slide.stride > 0 &&
                slide.padding >= 0 && slide.dilation > 0 && reach >> 31 == 0,
            "a size of the pooling is out of range");
    pooling.sizes[axis] = sizes[axis], pooling.pooled_sizes[axis] = pooled_sizes[axis];
    pooling.slides[axis] = slide;
    for (int32_t i = 0; i < pooled_sizes[axis]; ++i) {
      require(pooling.window(axis, i).count > 0,
              "max_pool: under this dilation a window holds only padding, and so has no maximum");
    }
  }
  return pooling;
}

// `blocking` is that of the result.
void pool(const Pooling& pooling, py::handle described, const Blocking& blocking, py::handle out,
          Recording recording) {
  const Device device = device_of(described);
  Activation x = activation_of(described, device);
  require(x.operands.blocking.elements() == pooling.elements() &&
              blocking.elements() == pooling.results() && blocking.blocks() == x.channels(),
          "the tensors do not have the sizes that were planned");
  x.operands.blocking = blocking;
  const int64_t plane = pooling.results() / pooling.outer;
  require(x.channels() == 1 || x.period() % plane == 0 ||
              (x.period() == 1 && x.channels() == pooling.inner),
          "the scales vary along an axis that is pooled");
  if (pooling.averages) {
    write_floats_to(out, device, pooling.results(), x.operands);
  } else {
    x.operands.output = outline_of(out).buffer("the result", device, pooling.results(), 16);
  }
  run_on(
      device, recording, pooling.elements(),
      [&](runtime::Stream& stream) { cuda::pool(pooling, x, stream); },
      [&](int threads) { cpu::pool(pooling, x, threads); });
}

}  // namespace

void bind_activations(py::module_& module) {
  const py::call_guard<runtime::DefaultFloats> floats;
  py::class_<HostRecoding>(module, "Recoding")
      .def(py::init<py::handle>(), "compiled"_a)
      .def("to_codes", &HostRecoding::to_codes, "arguments"_a, "result"_a, "given"_a, "recording"_a,
           floats)
      .def("to_floats", &HostRecoding::to_floats, "arguments"_a, "out"_a, "recording"_a, floats);
  py::class_<Pooling>(module, "Pooling")
      .def(py::init(&make_pooling), "outer"_a, "inner"_a, "sizes"_a, "pooled_sizes"_a, "taps"_a,
           "strides"_a, "paddings"_a, "dilations"_a, "averages"_a, "counts_padding"_a, "divisor"_a);
  module.def("pool", &pool, "pooling"_a, "x"_a, "blocking"_a, "out"_a, "recording"_a, floats);
  module.attr("MOST_RECODED_ARGUMENTS") = cuda::RecodingArguments::kMostArguments;
}

}  // namespace fewbits::bindings
