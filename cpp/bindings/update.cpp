// Gathers the tensors of an update, and checks that the kernels stay inside each of them.
#include "bindings/expression.h"
#include "bindings/quant_call.h"
#include "quant/update_backends.h"
#include "runtime/floats.h"

namespace fewbits::bindings {
namespace {

using namespace quant;
using runtime::Device;
using runtime::Tensor;

// Reads a Form of python/fewbits/_quant/updates.py.
UpdateForm form_of(py::handle described) {
  const py::object recipe = described.attr("native_recipe");
  const UpdateForm form{float_type(outline_of(described.attr("sample")), "a tensor of an update"),
                        recipe.is_none() ? nullptr : recipe.cast<const Recipe*>(),
                        field<bool>(described, "is_packed"), field<int>(described, "run"),
                        field<float>(described, "least")};
  require(form.type != FloatType::kFloat64, "an update takes no float64");
  require(form.recipe || (!form.is_packed && form.run == 0), "a packed tensor needs a recipe");
  if (!form.recipe) return form;
  const Scaling& scaling = form.recipe->scaling;
  const Codec& element = form.recipe->element->codec;
  const bool is_run = form.run >= UpdateForm::kShortestRun && form.run <= UpdateForm::kLongestRun &&
                      (form.run & (form.run - 1)) == 0;
  require((scaling.is_scaled ? is_run : form.run == 0) && !scaling.has_global &&
              !scaling.searches && scaling.zero_point == ZeroPoint::kNone &&
              element.rounding == Rounding::kStochastic && !element.needs_double,
          "an update cannot take this recipe");
  return form;
}

std::vector<UpdateForm> forms_of(const py::tuple& described) {
  std::vector<UpdateForm> forms;
  for (py::handle each : described) forms.push_back(form_of(each));
  return forms;
}

// The kernel reads a number that lies on its own device. Any other must lie on the CPU.
UpdateEntry::Number number_of(py::handle given, Device device) {
  if (PyFloat_Check(given.ptr())) return {nullptr, static_cast<float>(given.cast<double>())};
  const Tensor tensor = outline_of(given, "a number");
  require<TypeError>(tensor.type == runtime::kFloat32, "a number must be float32");
  const bool is_stored = tensor.device.is_cuda() || !device.is_cuda();
  const auto* data =
      static_cast<const float*>(tensor.buffer("a number", is_stored ? device : Device{}, 4, 4));
  return {is_stored ? data : nullptr, is_stored ? 0 : *data};
}

// Adds 1 to the counts that lie on the CPU, and returns the others. Torch would take ten times as
// long.
py::list count_up(const py::list& counts) {
  py::list others;
  for (py::handle each : counts) {
    const Tensor count = outline_of(each, "a count");
    if (count.device_type == dlpack::kCpu && count.type == runtime::kFloat32) {
      *static_cast<float*>(count.buffer("a count", {}, 4, 4)) += 1;
    } else {
      others.append(each);
    }
  }
  return others;
}

// A packed tensor is given as its Buffers, which start with the codes and the scales.
UpdateEntry::Memory memory_of(py::handle given, const UpdateForm& form, const UpdateEntry& entry,
                              Device device) {
  constexpr const char* kName = "a parameter, its gradient or its state";
  if (!form.is_packed) {
    const Tensor tensor = borrow(given, kName);
    const int size = bytes_of(form.type);
    require<TypeError>(float_type(tensor, kName) == form.type, kName, " has changed its dtype");
    return {tensor.buffer(kName, device, entry.rows * entry.length * size, size), nullptr};
  }
  const auto buffers = given.cast<py::tuple>();
  const int64_t bytes = entry.rows * packed_bytes(entry.length, form.bits());
  UpdateEntry::Memory memory{borrow(buffers[0], kName).buffer(kName, device, bytes), nullptr};
  if (!form.run) return memory;
  const int64_t blocks = entry.rows * ceil_div(entry.length, form.run);
  memory.scales = static_cast<uint8_t*>(
      borrow(buffers[1], kName)
          .buffer(kName, device, blocks * form.scale_bytes(), form.scale_bytes()));
  return memory;
}

class HostUpdate {
 public:
  HostUpdate(py::handle program, py::handle coefficients, const py::tuple& arguments,
             const py::tuple& results)
      : program_(program),
        coefficients_(coefficients),
        forms_(py::make_tuple(arguments, results)),
        update_{&program_.program,
                &coefficients_.program,
                field<std::string>(program, "source"),
                field<std::string>(coefficients, "source"),
                coefficients_.argument_count - 1,
                forms_of(arguments),
                forms_of(results)},
        definitions_(cuda::definitions_of(update_)) {
    const int tensors = arguments.size(), written = results.size();
    require(tensors <= UpdateEntry::kMostArguments && written <= UpdateEntry::kMostResults &&
                written <= tensors && update_.number_count <= UpdateNumbers::kMost,
            "an update has too many tensors or numbers");
    require(program_.argument_count == tensors + coefficients_.program.result_count &&
                program_.program.result_count == written && update_.number_count >= 0 &&
                !reads_rows(program_.program) && !reads_rows(coefficients_.program),
            "the expressions are not those of the update");
  }

  // Each entry is an Entry of python/fewbits/_quant/updates.py.
  void run(const py::list& given, const py::tuple& numbers, py::handle seed,
           Recording recording) const {
    const Tensor stored_seed = borrow(seed, "seed");
    const Device device = stored_seed.device;
    require(int(numbers.size()) == update_.number_count, "the numbers are not the update's");
    UpdateNumbers shared{static_cast<uint64_t*>(stored_seed.buffer("seed", device, 8, 8)), {}};
    for (size_t i = 0; i < numbers.size(); ++i) shared.numbers[i] = number_of(numbers[i], device);
    std::vector<UpdateEntry> entries;
    int64_t elements = 0;
    for (py::handle each : given) {
      entries.push_back(entry_of(each.cast<py::tuple>(), device));
      elements += entries.back().rows * entries.back().length;
    }
    run_on(
        device, recording, elements,
        [&](runtime::Stream& stream) { cuda::run(update_, definitions_, entries, shared, stream); },
        [&](int threads) { cpu::run(update_, entries, shared, threads); });
  }

 private:
  UpdateEntry entry_of(const py::tuple& given, Device device) const {
    enum { kRows, kLength, kOffset, kCount, kArguments, kResults };
    UpdateEntry entry{};
    entry.rows = given[kRows].cast<int64_t>();
    entry.length = given[kLength].cast<int64_t>();
    require(entry.rows > 0 && entry.length > 0 && entry.rows <= (int64_t{1} << 48) / entry.length,
            "an entry has no elements, or too many");
    entry.offset = given[kOffset].cast<uint64_t>();
    entry.count = number_of(given[kCount], device);
    const auto arguments = given[kArguments].cast<py::list>();
    for (size_t i = 0; i < update_.arguments.size(); ++i) {
      entry.arguments[i] = memory_of(arguments[i], update_.arguments[i], entry, device);
    }
    const auto results = given[kResults].cast<py::list>();
    for (size_t i = 0; i < update_.results.size(); ++i) {
      const UpdateForm &form = update_.results[i], &read = update_.arguments[i];
      const bool is_in_place = results[i].is(arguments[i]) && form.is_packed == read.is_packed &&
                               (form.is_packed ? form.recipe == read.recipe && form.run == read.run
                                               : form.type == read.type);
      entry.results[i] =
          is_in_place ? entry.arguments[i] : memory_of(results[i], form, entry, device);
    }
    return entry;
  }

  const HostProgram program_, coefficients_;
  const py::object forms_;  // They own the recipes.
  const Update update_;
  const std::string definitions_;
};

}  // namespace

void bind_update(py::module_& module) {
  py::class_<HostUpdate>(module, "Update")
      .def(py::init<py::handle, py::handle, const py::tuple&, const py::tuple&>(), "program"_a,
           "coefficients"_a, "arguments"_a, "results"_a, py::call_guard<runtime::DefaultFloats>())
      .def("run", &HostUpdate::run, "entries"_a, "numbers"_a, "seed"_a, "recording"_a,
           py::call_guard<runtime::DefaultFloats>());
  module.def("count_up", &count_up, "counts"_a);
  module.attr("SHORTEST_UPDATED_RUN") = UpdateForm::kShortestRun;
  module.attr("LONGEST_UPDATED_RUN") = UpdateForm::kLongestRun;
  module.attr("STREAM_LENGTH") = UpdateEntry::kStreamLength;
}

}  // namespace fewbits::bindings
