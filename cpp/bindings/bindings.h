// Each function here binds one namespace of the module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace fewbits::bindings {

namespace py = pybind11;
using namespace pybind11::literals;

void bind_runtime(py::module_& module);
void bind_quant(py::module_& module);
void bind_expression(py::module_& module);
void bind_layout(py::module_& module);
void bind_gemm_descriptors(py::module_& module);
void bind_gemm_call(py::module_& module);
void bind_conv(py::module_& module);
void bind_test(py::module_& module);

}  // namespace fewbits::bindings
