#include "expression/cpu/program.h"

namespace fewbits::expression {
namespace {

template <class Real>
Real value_of(const Instruction& step, const Real* arguments, const Real* values) {
  if (step.op == Op::kArgument) return arguments[step.operands[0]];
  if (step.op == Op::kConstant) return static_cast<Real>(step.constant);
  if (step.op == Op::kRowLength) return 1;
  const Real a = values[step.operands[0]], b = values[step.operands[1]],
             c = values[step.operands[2]];
  switch (step.op) {
#define FB_CASE(name) \
  case Op::k##name:   \
    return apply<Op::k##name>(a, b, c);
    FB_ELEMENTWISE_OPS(FB_CASE)
#undef FB_CASE
    case Op::kFakeQuantize:
      return fake_quantize(*step.element, *step.scaling, a, b, c);
    default:  // One element is its own sum and maximum.
      return a;
  }
}

template <class Real>
void evaluate_one(const Program& program, const Real* arguments, Real* results) {
  Real values[kMostInstructions];
  for (int i = 0; i < program.size; ++i) {
    values[i] = value_of(program.instructions[i], arguments, values);
  }
  for (int i = 0; i < program.result_count; ++i) results[i] = values[program.results[i]];
}

}  // namespace

Evaluate active_interpreter() { return FB_ACTIVE_ISA(kEvaluate); }

void evaluate(const Program& program, const float* arguments, float* results) {
  evaluate_one(program, arguments, results);
}

void evaluate(const Program& program, const double* arguments, double* results) {
  evaluate_one(program, arguments, results);
}

}  // namespace fewbits::expression
