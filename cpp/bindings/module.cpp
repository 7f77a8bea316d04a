#include "bindings/bindings.h"
#include "layout/coord.h"
#include "runtime/errors.h"

namespace fewbits::bindings {
namespace {

// Under pickle protocols 0 and 1, Python instantiates pybind11's base class, and that aborts the
// process. So every bound class is reduced as under protocol 2, which either works or raises.
void support_old_pickle_protocols(const py::module_& module) {
  const py::handle metaclass = py::type::handle_of(py::type::of<layout::Coord>());
  for (const auto& [name, member] : py::dict(module.attr("__dict__"))) {
    if (py::isinstance<py::module_>(member)) {
      support_old_pickle_protocols(py::reinterpret_borrow<py::module_>(member));
    } else if (py::isinstance(member, metaclass)) {
      member.attr("__reduce_ex__") = py::cpp_function(
          [](py::handle self, int protocol) {
            const py::handle object = reinterpret_cast<PyObject*>(&PyBaseObject_Type);
            return object.attr("__reduce_ex__")(self, std::max(protocol, 2));
          },
          py::name("__reduce_ex__"), py::is_method(member), "protocol"_a);
    }
  }
}

}  // namespace
}  // namespace fewbits::bindings

PYBIND11_MODULE(_native, module) {
  using namespace fewbits::bindings;
  module.doc() = "The native half of fewbits. Use it through the fewbits package.";
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const fewbits::TypeError& error) {
      py::set_error(PyExc_TypeError, error.what());
    }
  });
  bind_runtime(module);
  bind_quant(module);
  bind_expression(module);
  bind_layout(module);
  bind_gemm_descriptors(module);
  bind_gemm_call(module);
  bind_conv(module);
  bind_test(module);
  support_old_pickle_protocols(module);
}
