// Gathers the tensors that `statistics` compares on the CPU.
#include "quant/cpu/tally.h"

#include "bindings/quant_call.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;

cpu::Values values_of(const runtime::Tensor& tensor, const char* name, int64_t count) {
  const FloatType type = float_type(tensor, name);
  require<TypeError>(type != FloatType::kFloat64, name, " cannot be float64");
  return {tensor.buffer(name, {}, count * bytes_of(type), bytes_of(type)), type};
}

cpu::Sums tally_codes(const Recipe& recipe, const Blocking& blocking, py::handle x,
                      py::handle buffers, std::pair<float, float> unclipped) {
  require(!recipe.element->codec.needs_double, "the format needs float64");
  const cpu::Values input = values_of(borrow(x), "x", blocking.elements());
  QuantCall call(recipe, blocking, {});
  call.operands.input = input.data, call.operands.input_type = input.type;
  call.operands.output_type = FloatType::kFloat32;
  call.use_packed(buffers, /*is_fresh=*/false, /*is_written=*/false);
  const int threads = torch_threads();
  const py::gil_scoped_release release;
  return cpu::tally_codes(recipe, call.operands, {unclipped.first, unclipped.second}, threads);
}

cpu::Sums tally_values(py::handle x, py::handle y) {
  const runtime::Tensor input = borrow(x);
  const int64_t count = input.elements();
  require(count > 0, "x is empty");
  const cpu::Values from = values_of(input, "x", count), to = values_of(borrow(y), "y", count);
  const int threads = torch_threads();
  const py::gil_scoped_release release;
  return cpu::tally_values(from, to, count, threads);
}

}  // namespace

void bind_tally(py::module_& module) {
  const py::call_guard<runtime::DefaultFloats> floats;
  module.def("tally_codes", &tally_codes, "recipe"_a, "blocking"_a, "x"_a, "buffers"_a,
             "unclipped"_a, floats);
  module.def("tally_values", &tally_values, "x"_a, "y"_a, floats);
}

}  // namespace fewbits::bindings
