// Binds the procedure for levels, and rotations.
#include <pybind11/native_enum.h>

#include "bindings/quant_call.h"
#include "quant/level_recipe.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Tensor;

template <class Entry, size_t kCount>
void read_array(py::handle description, const char* name, Entry (&entries)[kCount]) {
  const auto found = field<std::array<Entry, kCount>>(description, name);
  std::copy(found.begin(), found.end(), entries);
}

// `description` is a Nesting of python/fewbits/_quant/nesting.py.
LevelRecipe make_recipe(const Recipe& cast, py::handle description) {
  Nesting n{};
  std::vector<Recipe::SharedCodec> formats;
  const auto read_levels = [&](const char* name, Level* levels) {
    int count = 0;
    for (py::handle level : description.attr(name)) {
      require(count < kMostLevels, "there are too many ", name);
      formats.push_back(field<std::shared_ptr<HostCodec>>(level, "codec"));
      levels[count++] = {formats.back()->codec,
                         field<bool>(level, "is_e8m0"),
                         field<Rule>(level, "rule"),
                         field<float>(level, "target"),
                         field<int32_t>(level, "target_exponent"),
                         field<float>(level, "floor"),
                         field<float>(level, "sign"),
                         field<bool>(level, "reports_overflow"),
                         {}};
    }
    return count;
  };
  n.scale_count = read_levels("scales", n.scales);
  n.bias_count = read_levels("biases", n.biases);
  n.fit = field<Fit>(description, "fit");
  n.division = field<Division>(description, "division");
  n.has_global = field<bool>(description, "has_global");
  n.global_target = field<float>(description, "global_target");
  n.has_zero_point = field<bool>(description, "has_zero_point");
  n.includes_zero = field<bool>(description, "includes_zero");
  n.long_end_sign = field<float>(description, "long_end_sign");
  n.nudge = field<float>(description, "nudge");
  n.blank = field<float>(description, "blank");
  n.tries = field<int32_t>(description, "tries");
  read_array(description, "inverse_ends", n.inverse_ends);
  read_array(description, "factors", n.factors);
  n.moves = field<int32_t>(description, "moves");
  read_array(description, "scale_moves", n.scale_moves);
  read_array(description, "bias_moves", n.bias_moves);
  n.second_target = field<float>(description, "second_target");
  return LevelRecipe(cast, std::move(formats), n);
}

Rotation make_rotation(const std::vector<bool>& negated) {
  const size_t length = negated.size();
  require(length <= kLongestRotation && (length & (length - 1)) == 0,
          "a rotation's length is a power of two, up to ", kLongestRotation);
  Rotation rotation{static_cast<int32_t>(length), {}};
  for (size_t i = 0; i < length; ++i) rotation.negated[i / 32] |= uint32_t{negated[i]} << i % 32;
  return rotation;
}

// Returns the blockings of a chain's levels, and their codes if there are buffers.
void read_chain(const QuantCall& call, const Level* levels, int count, const Blocking* blockings,
                py::handle buffers, const char* const (&names)[kMostLevels], LevelBuffer* out) {
  const Blocking* finer = &call.operands.blocking;
  for (int index = 0; index < count; finer = &blockings[index++]) {
    const Blocking& blocking = out[index].blocking = blockings[index];
    for (int axis = 0; axis < 3; ++axis) {
      const int64_t size = blocking.sizes[axis], extent = blocking.block[axis];
      const bool nests = index == 0 ? extent == finer->block[axis]
                                    : extent == size || extent % finer->block[axis] == 0;
      require(size == finer->sizes[axis] && nests,
              "each level must hold whole blocks of the one before");
    }
    if (buffers.is_none()) continue;
    out[index].codes = call.bytes(borrow(field<py::object>(buffers, names[index])), names[index],
                                  packed_bytes(blocking.blocks(), levels[index].format.bits), 1);
  }
}

// Which of x, buffers and out is None says what the operation is.
void convert_levels(const LevelRecipe& recipe, const Blocking& blocking,
                    const std::vector<Blocking>& levels, const Rotation& rotation, py::handle x,
                    py::handle buffers, py::handle out, py::handle mask, py::handle given,
                    Recording recording) {
  const Nesting& n = recipe.nesting;
  require(x.is_none() + buffers.is_none() + out.is_none() == 1,
          "two of x, buffers and out are needed");
  require(levels.size() == size_t(n.scale_count + n.bias_count), "each level needs a blocking");
  require(!rotation.length || blocking.elements() % rotation.length == 0,
          "a rotation's runs are whole");
  const Operation operation = x.is_none()     ? Operation::kDequantize
                              : out.is_none() ? Operation::kQuantize
                                              : Operation::kFakeQuantize;
  const Tensor floats = borrow(x.is_none() ? out : x);
  QuantCall call(recipe.cast.element->codec,
                 {n.scales[0].format.bits, n.has_global, n.has_zero_point}, blocking,
                 floats.device);
  if (!x.is_none()) call.read_from(floats), call.use_given(given);
  if (!out.is_none()) call.write_to(borrow(out));
  if (!buffers.is_none()) call.use_packed(buffers, false, operation == Operation::kQuantize);
  call.use_mask(mask);
  const Operands& operands = call.operands;
  require(!operands.given_scale.is_present && !operands.given_zero.is_present &&
              !(operation == Operation::kQuantize && operands.float_zero_points),
          "levels derive their scales and zero points");

  LevelCall whole{operation, operands, {}, rotation};
  read_chain(call, n.scales, n.scale_count, levels.data(), buffers,
             {"scales", "scales_2", "scales_3"}, whole.levels.scales);
  read_chain(call, n.biases, n.bias_count, levels.data() + n.scale_count, buffers,
             {"biases", "biases_2", "biases_3"}, whole.levels.biases);
  run_on(
      floats.device, recording, blocking.elements(),
      [&](runtime::Stream& stream) { cuda::run(recipe, whole, stream); },
      [&](int threads) { cpu::run(recipe, whole, threads); });
}

void rotate(const Rotation& rotation, bool is_inverse, int64_t length, py::handle x, py::handle out,
            Recording recording) {
  const Tensor input = borrow(x);
  const int64_t elements = input.elements();
  require(rotation.length > 0 && length > 0 && elements > 0 && elements % length == 0,
          "a rotation takes whole rows");
  const Codec unused{};
  QuantCall call(unused, {}, make_blocking({1, 1, elements}, {1, 1, 1}, elements), input.device);
  call.read_from(input);
  call.write_to(borrow(out));
  const Operands& o = call.operands;
  const RotationCall whole{rotation,     is_inverse,    elements / length, length,
                           o.input_type, o.output_type, o.input,           o.output};
  run_on(
      input.device, recording, elements,
      [&](runtime::Stream& stream) { cuda::rotate(whole, stream); },
      [&](int threads) { cpu::rotate(whole, threads); });
}

}  // namespace

void bind_levels(py::module_& module) {
  py::native_enum<Fit>(module, "Fit", "enum.Enum")
      .value("largest", Fit::kLargest)
      .value("signed_largest", Fit::kSignedLargest)
      .value("range", Fit::kRange)
      .value("mean", Fit::kMean)
      .finalize();
  py::native_enum<Division>(module, "Division", "enum.Enum")
      .value("exact", Division::kExact)
      .value("ggml", Division::kGgml)
      .value("hif", Division::kHif)
      .finalize();
  py::class_<LevelRecipe>(module, "LevelRecipe").def(py::init(&make_recipe), "cast"_a, "nesting"_a);
  py::class_<Rotation>(module, "Rotation").def(py::init(&make_rotation), "negated"_a);
  const py::call_guard<runtime::DefaultFloats> floats;
  module.def("convert_levels", &convert_levels, "recipe"_a, "blocking"_a, "levels"_a, "rotation"_a,
             "x"_a, "buffers"_a, "out"_a, "mask"_a, "given"_a, "recording"_a, floats);
  module.def("rotate", &rotate, "rotation"_a, "is_inverse"_a, "length"_a, "x"_a, "out"_a,
             "recording"_a, floats);
}

}  // namespace fewbits::bindings
