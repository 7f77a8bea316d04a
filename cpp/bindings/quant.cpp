#include <pybind11/native_enum.h>

#include <array>
#include <optional>

#include "bindings/exchange.h"
#include "bindings/fields.h"
#include "quant/recipe.h"
#include "runtime/errors.h"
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

// As a plain pointer, None would take pybind11 a microsecond to convert.
using Recording = std::optional<RecordingStream*>;

// Up to this many elements, a call on the CPU is too short to share out or to release the GIL for.
constexpr int64_t kFewElements = 1024;

// The storage of a tensor that was allocated for this call needs no check.
Tensor borrow_result(py::handle tensor, bool is_fresh) {
  return is_fresh ? outline_of(tensor) : borrow(tensor);
}

// Gathers a call's operands, and checks that the kernels stay inside each of them.
class Call {
 public:
  Call(const Recipe& recipe, const Blocking& blocking, Device device)
      : recipe_(recipe), device_(device) {
    operands_.blocking = blocking;
  }

  void read_from(const Tensor& x) { operands_.input = floats(x, "x", operands_.input_type); }
  void write_to(const Tensor& out) { operands_.output = floats(out, "out", operands_.output_type); }

  void use_mask(py::handle mask) {
    if (!mask.is_none())
      operands_.mask = bytes(borrow(mask), "mask", operands_.blocking.elements(), 1);
  }

  // `buffers` is a Buffers of python/fewbits/_quant/packing.py.
  void use_packed(py::handle buffers, bool is_fresh) {
    const auto buffer = [&](const char* name) {
      return borrow_result(field<py::object>(buffers, name), is_fresh);
    };
    const Blocking& blocking = operands_.blocking;
    const Scaling& scaling = recipe_.scaling;
    const Codec& element = recipe_.element->codec;
    const int64_t rows = blocking.elements() / blocking.row_length;
    operands_.codes =
        bytes(buffer("codes"), "codes", rows * packed_bytes(blocking.row_length, element.bits), 1);
    if (!scaling.is_scaled) return;
    const int alignment = scaling.has_global ? 4 : scaling.format.bits / 8;
    place_scales(scaling,
                 bytes(buffer("scales"), "scales", scale_bytes(scaling, blocking), alignment),
                 operands_);
    if (scaling.zero_point == ZeroPoint::kNone) return;
    const Tensor zero_points = buffer("zero_points");
    operands_.float_zero_points = zero_points.type == runtime::kFloat32;
    operands_.zero_points =
        bytes(zero_points, "zero points", zero_point_bytes(element, operands_), 4);
  }

  // `given` is a Given of python/fewbits/_quant/recipe.py.
  void use_given(py::handle given) {
    if (recipe_.scaling.is_scaled) {
      const int64_t blocks = operands_.blocking.blocks();
      operands_.given_scale = numbers(given, "scale", blocks);
      operands_.given_zero = numbers(given, "zero_point", blocks);
      operands_.given_global = numbers(given, "global_scale", 1);
    }
    const auto seed = field<py::object>(given, "seed");
    if (py::isinstance<py::int_>(seed)) {
      operands_.seed = seed.cast<uint64_t>();
    } else {
      operands_.stored_seed = reinterpret_cast<uint64_t*>(bytes(borrow(seed), "seed", 8, 8));
    }
    operands_.offset = field<uint64_t>(given, "offset");
  }

  void keep_zero_points_as_floats(bool as_floats) { operands_.float_zero_points = as_floats; }

  void run(Operation operation, Recording recording) {
    if (recording) return cuda::run(operation, recipe_, operands_, **recording);
    if (device_.is_cuda()) {
      TorchStream stream(device_);
      return cuda::run(operation, recipe_, operands_, stream);
    }
    if (operands_.blocking.elements() <= kFewElements)
      return cpu::run(operation, recipe_, operands_, 1);
    const int threads = torch_threads();
    const py::gil_scoped_release release;
    cpu::run(operation, recipe_, operands_, threads);
  }

 private:
  void* floats(const Tensor& tensor, const char* name, FloatType& type) const {
    type = float_type(tensor, name);
    return tensor.buffer(name, device_, operands_.blocking.elements() * bytes_of(type),
                         bytes_of(type));
  }

  uint8_t* bytes(const Tensor& tensor, const char* name, int64_t count, int alignment) const {
    return static_cast<uint8_t*>(tensor.buffer(name, device_, count, alignment));
  }

  Given numbers(py::handle description, const char* name, int64_t blocks) const {
    const auto given = field<py::object>(description, name);
    if (given.is_none()) return {};
    if (py::isinstance<py::float_>(given)) return {true, given.cast<float>(), nullptr, 0};
    const Tensor tensor = borrow(given);
    require<TypeError>(tensor.type == runtime::kFloat32, name, " must be float32");
    const int64_t stride = tensor.elements() != 1;
    const void* values = tensor.buffer(name, device_, 4 * (stride ? blocks : 1), 4);
    return {true, 0, static_cast<const float*>(values), stride};
  }

  const Recipe& recipe_;
  Device device_;
  Operands operands_{};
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
  call.keep_zero_points_as_floats(float_zero_points);
  call.run(Operation::kFakeQuantize, recording);
}

void quantize(const Recipe& recipe, const Blocking& blocking, py::handle x, py::handle buffers,
              py::handle given, bool is_fresh, Recording recording) {
  const Tensor input = borrow(x);
  Call call(recipe, blocking, input.device);
  call.read_from(input);
  call.use_packed(buffers, is_fresh);
  call.use_given(given);
  call.run(Operation::kQuantize, recording);
}

void dequantize(const Recipe& recipe, const Blocking& blocking, py::handle buffers, py::handle out,
                bool is_fresh, Recording recording) {
  const Tensor output = borrow_result(out, is_fresh);
  Call call(recipe, blocking, output.device);
  call.use_packed(buffers, /*is_fresh=*/false);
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
  if (recording) return cuda::min_max(type, from, input.elements(), to, **recording);
  if (input.device.is_cuda()) {
    TorchStream stream(input.device);
    return cuda::min_max(type, from, input.elements(), to, stream);
  }
  const int threads = torch_threads();
  const py::gil_scoped_release release;
  cpu::min_max(type, from, input.elements(), to, threads);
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
           "scale_format"_a, "scaling"_a);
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
}

}  // namespace fewbits::bindings
