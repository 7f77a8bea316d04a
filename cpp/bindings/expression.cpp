#include "bindings/expression.h"

#include <pybind11/native_enum.h>

#include "bindings/fields.h"
#include "quant/recipe.h"
#include "runtime/errors.h"

namespace fewbits::bindings {

using expression::Op;

HostProgram::HostProgram(py::handle compiled) : recipes_(compiled.attr("recipes")) {
  const py::object described = compiled.attr("program");
  argument_count = field<int>(described, "argument_count");
  results_ = field<std::vector<int32_t>>(described, "results");
  const auto require_under = [](int32_t index, int end) {
    require(index >= 0 && index < end, "an expression names a value that it does not have");
  };
  for (py::handle step : described.attr("instructions")) {
    expression::Instruction made{};
    made.op = field<Op>(step, "op");
    made.is_uniform = field<bool>(step, "is_uniform");
    made.constant = field<double>(step, "constant");
    const auto operands = field<std::vector<int32_t>>(step, "operands");
    if (made.op == Op::kArgument) {
      require_under(made.operands[0] = field<int32_t>(step, "which"), argument_count);
    } else if (made.op != Op::kConstant && made.op != Op::kRowLength) {
      for (size_t i = 0; i < 3; ++i) {
        require_under(made.operands[i] = operands.at(i < operands.size() ? i : 0),
                      instructions_.size());
      }
    }
    if (made.op == Op::kFakeQuantize) {
      const auto& recipe = recipes_[step.attr("which")].cast<const quant::Recipe&>();
      made.element = &recipe.element->codec;
      made.scaling = &recipe.scaling;
    }
    require(!is_reduction(made.op) || !instructions_[made.operands[0]].is_uniform,
            "an expression reduces a value that has no row");
    instructions_.push_back(made);
  }
  require(instructions_.size() <= expression::kMostInstructions, "an expression is too long");
  for (int32_t result : results_) require_under(result, instructions_.size());
  program = {instructions_.data(), static_cast<int32_t>(instructions_.size()), results_.data(),
             static_cast<int32_t>(results_.size())};
}

void bind_expression(py::module_& parent) {
  py::module_ module = parent.def_submodule("expression");
  py::native_enum<Op> ops(module, "Op", "enum.Enum");
#define FB_VALUE(name) ops.value(#name, Op::k##name);
  FB_ELEMENTWISE_OPS(FB_VALUE)
  FB_OTHER_OPS(FB_VALUE)
#undef FB_VALUE
  ops.finalize();
  module.attr("MOST_INSTRUCTIONS") = expression::kMostInstructions;
  py::class_<HostProgram>(module, "HostProgram").def(py::init<py::handle>(), "compiled"_a);
}

}  // namespace fewbits::bindings
