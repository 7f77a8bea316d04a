#include <pybind11/native_enum.h>

#include <algorithm>
#include <array>

#include "bindings/quant_call.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Device;
using runtime::Tensor;

// `description` is a Codec of python/fewbits/_quant/codecs.py.
std::shared_ptr<HostCodec> make_codec(py::handle description, Kind kind, Rounding rounding,
                                      Overflow overflow) {
  Codec codec{};
  codec.kind = kind;
  codec.rounding = rounding;
  codec.overflow = overflow;
  codec.random_bits = field<int32_t>(description, "random_bits");
  codec.bits = field<int32_t>(description, "bits");
  codec.is_signed = field<bool>(description, "is_signed");
  codec.needs_double = field<bool>(description, "needs_double");
  codec.lowest = field<double>(description, "lowest");
  codec.highest = field<double>(description, "highest");
  codec.nan_code = field<int32_t>(description, "nan_code");
  codec.infinity_code = field<int32_t>(description, "infinity_code");
  codec.negative_infinity_code = field<int32_t>(description, "negative_infinity_code");
  codec.mantissa = field<int32_t>(description, "mantissa");
  codec.min_exponent = field<int32_t>(description, "min_exponent");
  codec.max_exponent = field<int32_t>(description, "max_exponent");
  codec.has_subnormals = field<bool>(description, "has_subnormals");
  codec.has_zero = field<bool>(description, "has_zero");
  codec.has_negative_zero = field<bool>(description, "has_negative_zero");
  codec.fraction = field<int32_t>(description, "fraction");
  codec.least_input = field<double>(description, "least_input");
  codec.most_input = field<double>(description, "most_input");
  TableData table;
  table.value_of_code = field<std::vector<float>>(description, "value_of_code");
  table.code_of_rank = field<std::vector<int32_t>>(description, "code_of_rank");
  table.value_of_rank = field<std::vector<float>>(description, "value_of_rank");
  table.float_thresholds = field<std::vector<float>>(description, "float_thresholds");
  table.double_thresholds = field<std::vector<double>>(description, "double_thresholds");
  return std::make_shared<HostCodec>(codec, std::move(table));
}

// `description` is a Scaling of python/fewbits/_quant/recipe.py.
Recipe make_recipe(std::shared_ptr<HostCodec> element, std::shared_ptr<HostCodec> own_element,
                   const HostCodec& scale_format, py::handle description) {
  Scaling scaling{};
  scaling.is_scaled = field<bool>(description, "is_scaled");
  scaling.has_global = field<bool>(description, "has_global");
  scaling.searches = field<bool>(description, "searches");
  scaling.rule = field<Rule>(description, "rule");
  scaling.zero_point = field<ZeroPoint>(description, "zero_point");
  scaling.target = field<float>(description, "target");
  scaling.target_exponent = field<int32_t>(description, "target_exponent");
  scaling.global_target = field<float>(description, "global_target");
  scaling.floor = field<float>(description, "floor");
  scaling.infinities = field<Infinities>(description, "infinities");
  scaling.reports_overflow = field<bool>(description, "reports_overflow");
  return Recipe(std::move(element), std::move(own_element), scale_format, scaling);
}

class Call : public QuantCall {
 public:
  Call(const Recipe& recipe, const Blocking& blocking, Device device)
      : QuantCall(recipe, blocking, device), recipe_(recipe) {}

  void run(Operation operation, Recording recording) {
    run_on(
        device(), recording, operands.blocking.elements(),
        [&](runtime::Stream& stream) { cuda::run(operation, recipe_, operands, stream); },
        [&](int threads) { cpu::run(operation, recipe_, operands, threads); });
  }

 private:
  const Recipe& recipe_;
};

void fake_quantize(const Recipe& recipe, const Blocking& blocking, py::handle x, py::handle out,
                   py::handle mask, py::handle given, bool float_zero_points, bool is_fresh,
                   Recording recording) {
  const Tensor input = borrow(x);
  Call call(recipe, blocking, input.device);
  call.read_from(input);
  call.write_to(borrow_result(out, is_fresh));
  call.use_mask(mask);
  call.use_given(given);
  call.operands.float_zero_points = float_zero_points;
  call.run(Operation::kFakeQuantize, recording);
}

void quantize(const Recipe& recipe, const Blocking& blocking, py::handle x, py::handle buffers,
              py::handle given, bool is_fresh, Recording recording) {
  const Tensor input = borrow(x);
  Call call(recipe, blocking, input.device);
  call.read_from(input);
  call.use_packed(buffers, is_fresh, /*is_written=*/true);
  call.use_given(given);
  call.run(Operation::kQuantize, recording);
}

void dequantize(const Recipe& recipe, const Blocking& blocking, py::handle buffers, py::handle out,
                bool is_fresh, Recording recording) {
  const Tensor output = borrow_result(out, is_fresh);
  Call call(recipe, blocking, output.device);
  call.use_packed(buffers, /*is_fresh=*/false, /*is_written=*/false);
  call.write_to(output);
  call.run(Operation::kDequantize, recording);
}

void min_max(py::handle x, py::handle out, Recording recording) {
  const Tensor input = borrow(x);
  const FloatType type = float_type(input, "x");
  require<TypeError>(type != FloatType::kFloat64, "keys are 32 bits wide, so x cannot be float64");
  const int size = bytes_of(type);
  const void* from = input.buffer("x", input.device, size, size);
  void* to = borrow(out).buffer("out", input.device, 2 * size, size);
  run_on(
      input.device, recording, input.elements(),
      [&](runtime::Stream& stream) { cuda::min_max(type, from, input.elements(), to, stream); },
      [&](int threads) { cpu::min_max(type, from, input.elements(), to, threads); });
}

// Torch would take four operators for this, which is most of a small call's time.
bool has_entry_outside(py::handle numbers, float least, float most) {
  const runtime::Tensor x = borrow(numbers);
  require<TypeError>(x.type == runtime::kFloat32 && !x.device.is_cuda(),
                     "numbers must be float32, and on the CPU");
  const auto* first = static_cast<const float*>(x.buffer("numbers", x.device, 4 * x.elements(), 4));
  return std::any_of(first, first + x.elements(), [=](float y) { return y < least || y > most; });
}

void bind_enums(py::module_& module) {
  py::native_enum<Kind>(module, "Kind", "enum.Enum")
      .value("minifloat", Kind::kMinifloat)
      .value("integer", Kind::kInteger)
      .value("hifloat8", Kind::kHiFloat8)
      .value("table", Kind::kTable)
      .finalize();
  py::native_enum<Rounding>(module, "Rounding", "enum.Enum")
      .value("nearest_even", Rounding::kNearestEven)
      .value("nearest_away", Rounding::kNearestAway)
      .value("nearest_up", Rounding::kNearestUp)
      .value("toward_zero", Rounding::kTowardZero)
      .value("up", Rounding::kUp)
      .value("down", Rounding::kDown)
      .value("stochastic", Rounding::kStochastic)
      .value("odd", Rounding::kOdd)
      .finalize();
  py::native_enum<Overflow>(module, "Overflow", "enum.Enum")
      .value("saturate", Overflow::kSaturate)
      .value("infinity", Overflow::kInfinity)
      .value("nan", Overflow::kNan)
      .value("unbounded", Overflow::kUnbounded)
      .value("wrap", Overflow::kWrap)
      .finalize();
  py::native_enum<Infinities>(module, "Infinities", "enum.Enum")
      .value("overflow", Infinities::kOverflow)
      .value("kept", Infinities::kKept)
      .value("propagate", Infinities::kPropagate)
      .finalize();
  py::native_enum<Rule>(module, "Rule", "enum.Enum")
      .value("nearest", Rule::kNearest)
      .value("rceil", Rule::kRceil)
      .value("floor", Rule::kFloor)
      .value("ceil", Rule::kCeil)
      .value("even", Rule::kEven)
      .finalize();
  py::native_enum<ZeroPoint>(module, "ZeroPoint", "enum.Enum")
      .value("none", ZeroPoint::kNone)
      .value("before_rounding", ZeroPoint::kBeforeRounding)
      .value("after_rounding", ZeroPoint::kAfterRounding)
      .finalize();
}

}  // namespace

void bind_quant(py::module_& parent) {
  py::module_ module = parent.def_submodule("quant");
  bind_enums(module);
  py::class_<HostCodec, std::shared_ptr<HostCodec>>(module, "Codec")
      .def(py::init(&make_codec), "description"_a, "kind"_a, "rounding"_a, "overflow"_a)
      .def("source", &HostCodec::source, "name"_a)
      .def("constant", &HostCodec::constant, "name"_a);
  py::class_<Recipe>(module, "Recipe")
      .def(py::init(&make_recipe), "element"_a.none(false), "own_element"_a.none(false),
           "scale_format"_a, "scaling"_a)
      .def_readonly("source", &Recipe::source)
      .def_property_readonly("ignores_tiny_quotients", [](const Recipe& recipe) {
        return cuda::ignores_tiny_quotients(recipe.element->codec);
      });
  using Triple = std::array<int64_t, 3>;
  py::class_<Blocking>(module, "Blocking")
      .def(py::init([](Triple sizes, Triple block, int64_t row_length) {
             return make_blocking({sizes[0], sizes[1], sizes[2]}, {block[0], block[1], block[2]},
                                  row_length);
           }),
           "sizes"_a, "block"_a, "row_length"_a);

  const py::call_guard<runtime::DefaultFloats> floats;
  module.def("fake_quantize", &fake_quantize, "recipe"_a, "blocking"_a, "x"_a, "out"_a, "mask"_a,
             "given"_a, "float_zero_points"_a, "is_fresh"_a, "recording"_a, floats);
  module.def("quantize", &quantize, "recipe"_a, "blocking"_a, "x"_a, "buffers"_a, "given"_a,
             "is_fresh"_a, "recording"_a, floats);
  module.def("dequantize", &dequantize, "recipe"_a, "blocking"_a, "buffers"_a, "out"_a,
             "is_fresh"_a, "recording"_a, floats);
  module.def("min_max", &min_max, "x"_a, "out"_a, "recording"_a, floats);
  module.def("has_entry_outside", &has_entry_outside, "numbers"_a, "least"_a, "most"_a);
  bind_levels(module);
  bind_forms(module);
  bind_prologue(module);
  bind_activations(module);
  bind_update(module);
  bind_tally(module);
}

}  // namespace fewbits::bindings
