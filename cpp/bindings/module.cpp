#include "bindings/bindings.h"
#include "runtime/errors.h"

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
  bind_layout(module);
  bind_gemm_descriptors(module);
  bind_gemm_call(module);
  bind_conv(module);
  bind_test(module);
}
