#include <array>

#include "bindings/exchange.h"
#include "quant/recipe.h"
#include "runtime/errors.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Device;
using runtime::Tensor;

template <class Value>
void read(const py::dict& fields, const char* name, Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    value = static_cast<Value>(fields[name].cast<int>());
  } else {
    value = fields[name].cast<Value>();
  }
}

#define FB_READ(owner, field) read(fields, #field, owner.field)

std::shared_ptr<HostCodec> make_codec(const py::dict& fields) {
  Codec codec{};
  FB_READ(codec, kind), FB_READ(codec, rounding), FB_READ(codec, overflow), FB_READ(codec, bits);
  FB_READ(codec, is_signed), FB_READ(codec, needs_double), FB_READ(codec, lowest);
  FB_READ(codec, highest), FB_READ(codec, nan_code), FB_READ(codec, infinity_code);
  FB_READ(codec, mantissa), FB_READ(codec, min_exponent), FB_READ(codec, max_exponent);
  FB_READ(codec, has_subnormals), FB_READ(codec, has_zero), FB_READ(codec, has_negative_zero);
  FB_READ(codec, fraction), FB_READ(codec, negative_infinity_code), FB_READ(codec, least_input);
  FB_READ(codec, most_input), FB_READ(codec, random_bits);
  TableData table;
  FB_READ(table, value_of_code), FB_READ(table, code_of_rank), FB_READ(table, value_of_rank);
  FB_READ(table, float_thresholds), FB_READ(table, double_thresholds);
  return std::make_shared<HostCodec>(codec, std::move(table));
}

Recipe make_recipe(std::shared_ptr<HostCodec> element, std::shared_ptr<HostCodec> own_element,
                   const HostCodec& scale_format, const py::dict& fields) {
  Scaling scaling{};
  FB_READ(scaling, is_scaled), FB_READ(scaling, has_global), FB_READ(scaling, searches);
  FB_READ(scaling, rule), FB_READ(scaling, zero_point), FB_READ(scaling, target);
  FB_READ(scaling, target_exponent), FB_READ(scaling, global_target), FB_READ(scaling, floor);
  FB_READ(scaling, infinities), FB_READ(scaling, reports_overflow);
  return Recipe(std::move(element), std::move(own_element), scale_format, scaling);
}

// Gathers a call's operands, having checked that the kernels stay inside each of them.
class Call {
 public:
  Call(const Recipe& recipe, const Blocking& blocking, Device device)
      : recipe_(recipe), device_(device) {
    operands_.blocking = blocking;
  }

  void read_from(const Tensor& x) { operands_.input = floats(x, "x", operands_.input_type); }
  void write_to(const Tensor& out) { operands_.output = floats(out, "out", operands_.output_type); }

  void use_mask(py::handle mask) {
    if (!mask.is_none()) operands_.mask = bytes(mask, "mask", operands_.blocking.elements(), 1);
  }

  void use_packed(py::handle codes, py::handle scales, py::handle zero_points) {
    const Blocking& blocking = operands_.blocking;
    const Scaling& scaling = recipe_.scaling;
    const Codec& element = recipe_.element->codec;
    const int64_t rows = blocking.elements() / blocking.row_length;
    operands_.codes =
        bytes(codes, "codes", rows * packed_bytes(blocking.row_length, element.bits), 1);
    if (!scaling.is_scaled) return;
    const int alignment = scaling.has_global ? 4 : scaling.format.bits / 8;
    place_scales(scaling, bytes(scales, "scales", scale_bytes(scaling, blocking), alignment),
                 operands_);
    if (scaling.zero_point == ZeroPoint::kNone) return;
    operands_.float_zero_points = borrow(zero_points).type == runtime::kFloat32;
    operands_.zero_points =
        bytes(zero_points, "zero points", zero_point_bytes(element, operands_), 4);
  }

  // `given` is (scale, zero point, global scale, seed, offset).
  void use_given(const py::tuple& given) {
    operands_.given_scale = numbers(given[0], "scale", operands_.blocking.blocks());
    operands_.given_zero = numbers(given[1], "zero_point", operands_.blocking.blocks());
    operands_.given_global = numbers(given[2], "global_scale", 1);
    if (py::isinstance<py::int_>(given[3])) {
      operands_.seed = given[3].cast<uint64_t>();
    } else {
      operands_.stored_seed = reinterpret_cast<uint64_t*>(bytes(given[3], "seed", 8, 8));
    }
    operands_.offset = given[4].cast<uint64_t>();
  }

  void keep_zero_points_as_floats(bool as_floats) { operands_.float_zero_points = as_floats; }

  void run(Operation operation, RecordingStream* recording) {
    if (recording) return cuda::run(operation, recipe_, operands_, *recording);
    if (device_.is_cuda()) {
      TorchStream stream(device_);
      return cuda::run(operation, recipe_, operands_, stream);
    }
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

  uint8_t* bytes(py::handle tensor, const char* name, int64_t count, int alignment) const {
    return static_cast<uint8_t*>(borrow(tensor).buffer(name, device_, count, alignment));
  }

  Given numbers(py::handle given, const char* name, int64_t blocks) const {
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
                   py::handle mask, const py::tuple& given, bool float_zero_points,
                   RecordingStream* recording) {
  const Tensor input = borrow(x);
  Call call(recipe, blocking, input.device);
  call.read_from(input);
  call.write_to(borrow(out));
  call.use_mask(mask);
  call.use_given(given);
  call.keep_zero_points_as_floats(float_zero_points);
  call.run(Operation::kFakeQuantize, recording);
}

void quantize(const Recipe& recipe, const Blocking& blocking, py::handle x, py::handle codes,
              py::handle scales, py::handle zero_points, const py::tuple& given,
              RecordingStream* recording) {
  const Tensor input = borrow(x);
  Call call(recipe, blocking, input.device);
  call.read_from(input);
  call.use_packed(codes, scales, zero_points);
  call.use_given(given);
  call.run(Operation::kQuantize, recording);
}

void dequantize(const Recipe& recipe, const Blocking& blocking, py::handle codes, py::handle scales,
                py::handle zero_points, py::handle out, RecordingStream* recording) {
  const Tensor output = borrow(out);
  Call call(recipe, blocking, output.device);
  call.use_packed(codes, scales, zero_points);
  call.write_to(output);
  call.run(Operation::kDequantize, recording);
}

void min_max(py::handle x, py::handle out, RecordingStream* recording) {
  const Tensor input = borrow(x);
  const FloatType type = float_type(input, "x");
  require<TypeError>(type != FloatType::kFloat64, "keys are 32 bits wide, so x cannot be float64");
  const int size = bytes_of(type);
  const void* from = input.buffer("x", input.device, size, size);
  void* to = borrow(out).buffer("out", input.device, 2 * size, size);
  if (recording) return cuda::min_max(type, from, input.elements(), to, *recording);
  if (input.device.is_cuda()) {
    TorchStream stream(input.device);
    return cuda::min_max(type, from, input.elements(), to, stream);
  }
  const int threads = torch_threads();
  const py::gil_scoped_release release;
  cpu::min_max(type, from, input.elements(), to, threads);
}

}  // namespace

void bind_quant(py::module_& parent) {
  py::module_ module = parent.def_submodule("quant");
  py::class_<HostCodec, std::shared_ptr<HostCodec>>(module, "Codec")
      .def(py::init(&make_codec), "fields"_a)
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
             "given"_a, "float_zero_points"_a, "recording"_a.none(true), floats);
  module.def("quantize", &quantize, "recipe"_a, "blocking"_a, "x"_a, "codes"_a, "scales"_a,
             "zero_points"_a, "given"_a, "recording"_a.none(true), floats);
  module.def("dequantize", &dequantize, "recipe"_a, "blocking"_a, "codes"_a, "scales"_a,
             "zero_points"_a, "out"_a, "recording"_a.none(true), floats);
  module.def("min_max", &min_max, "x"_a, "out"_a, "recording"_a.none(true), floats);
}

}  // namespace fewbits::bindings
