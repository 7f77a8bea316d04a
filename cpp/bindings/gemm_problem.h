// Reads the descriptions of a GEMM and of its kernels that Python makes.
#pragma once

#include "bindings/bindings.h"
#include "gemm/launch.h"

namespace fewbits::bindings {

// Takes a fewbits._ops.problem.Problem, which owns the codecs and so must outlive the result.
gemm::Call call_from(py::handle problem);

gemm::GpuLaunch launch_from(py::handle launch);

void bind_gemm_enums(py::module_& module);

}  // namespace fewbits::bindings
