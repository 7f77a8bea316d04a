// Binds what plans, keys and runs a product.
#include <pybind11/typing.h>

#include "bindings/launcher.h"
#include "bindings/replay.h"

namespace fewbits::bindings {
namespace {

// Returns a method that gives the `_parts` of a layer's parameter, or None unless that is a
// QuantizedTensor. As a property's getter, Dynamo takes its value as it comes, and so never meets
// the subclass.
py::object parts_getter(const py::str& name) {
  const auto get = [name](py::handle layer) -> py::object {
    static const Name parameters("_parameters"), contents("_contents"), known("parts"),
        parts("_parts");
    const py::object all = parameters.of(layer);
    if (!all.contains(name)) return py::none();
    const py::object weight = all[name];
    if (is_plain_tensor(weight) || !py::hasattr(weight, contents.text())) return py::none();
    const py::object found = known.of(contents.of(weight));
    return found.is_none() ? parts.of(weight) : found;
  };
  return py::cpp_function(get, py::is_method(py::none()));
}

}  // namespace

void bind_gemm_call(py::module_& parent) {
  py::module_ module = parent.def_submodule("gemm_call");
  bind_gemm_enums(module);
  module.def(
      "signature",
      [](py::handle product, py::handle call, bool any_rows) -> py::typing::Optional<py::bytes> {
        return signature(product, call, any_rows);
      },
      "product"_a, "call"_a, "any_rows"_a = false);
  module.def("parts_getter", &parts_getter, "name"_a);
  module.def(
      "quantizing_sources",
      [](py::handle quantization, bool only_scales) {
        return Quantizer(quantization, call_names().input).sources(only_scales);
      },
      "quantization"_a, "only_scales"_a);
  py::class_<gemm::CpuDescription>(module, "CpuDescription")
      .def_readonly("kernel", &gemm::CpuDescription::kernel)
      .def_readonly("reason", &gemm::CpuDescription::reason)
      .def_readonly("gemv_rows", &gemm::CpuDescription::gemv_rows)
      .def_readonly("is_rounded", &gemm::CpuDescription::is_rounded);
  module.def(
      "describe_cpu",
      [](py::handle problem, gemm::CpuPolicy policy) {
        return gemm::describe_cpu(Binder(problem).call().unbound(), policy);
      },
      "problem"_a, "policy"_a);
  py::class_<Launcher>(module, "Launcher")
      .def(py::init<const py::object&>(), "program"_a)
      .def("for_rows", &Launcher::for_rows, "rows"_a, "input"_a, "result"_a, "resizes"_a)
      .def(
          "run",
          [](py::object self, py::handle call, py::handle d) {
            self.cast<Launcher&>().run(call, d);
            Replay::note(self, call, d);
          },
          "call"_a, "d"_a)
      .def("run_on", &Launcher::run_on, "call"_a, "d"_a, "stream"_a)
      .def("run_list", &Launcher::run_list, "launchers"_a, "calls"_a, "results"_a)
      .def_static("run_list_on", &Launcher::run_list_on, "launchers"_a, "calls"_a, "results"_a,
                  "stream"_a)
      .def("list_capacities", &Launcher::list_capacities);
  module.def(
      "arguments_key",
      [](const py::tuple& arguments) -> py::typing::Optional<py::tuple> {
        return arguments_key(arguments);
      },
      "arguments"_a);
  py::class_<Replay>(module, "Replay")
      .def_static("launches_of", &Replay::launches_of, "function"_a)
      .def_static("of", &Replay::of, "launches"_a, "tensors"_a, "allocators"_a, "outputs"_a)
      .def_static("note_other_step", &Replay::note_other_step)
      .def("run", &Replay::run, "call"_a, "inputs"_a);
}

}  // namespace fewbits::bindings
