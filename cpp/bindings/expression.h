// Reads a fewbits._quant.expressions.Compiled, for the CPU's interpreter.
#pragma once

#include <vector>

#include "bindings/bindings.h"
#include "expression/cpu/program.h"

namespace fewbits::bindings {

class HostProgram {
 public:
  explicit HostProgram(py::handle compiled);
  HostProgram(const HostProgram&) = delete;

  expression::Program program;
  int argument_count;

 private:
  py::object recipes_;  // They own the codecs.
  std::vector<expression::Instruction> instructions_;
  std::vector<int32_t> results_;
};

}  // namespace fewbits::bindings
