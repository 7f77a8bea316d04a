// The CPU interprets an expression, one instruction at a time over a strip of elements, so it needs
// no compiler. python/fewbits/_expressions/program.py makes the instructions.
#pragma once

#include "expression/operations.h"
#include "runtime/cpu.h"

namespace fewbits::expression {

inline constexpr int kMostInstructions = 256;
// A strip's buffers are read and written up to a multiple of this many elements.
inline constexpr int kStripPadding = 16;

struct Instruction {
  Op op;
  // These are earlier instructions, and unused ones repeat the first. An argument has its index.
  int32_t operands[3];
  bool is_uniform;  // It has one value for a whole strip.
  double constant;
  // Only kFakeQuantize has these.
  const numeric::Codec* element;
  const quant::Scaling* scaling;
};

struct Program {
  const Instruction* instructions;
  int32_t size;
  const int32_t* results;  // Each is an instruction.
  int32_t result_count;
};

FB_INLINE bool is_reduction(Op op) { return op == Op::kRowSum || op == Op::kRowMaximum; }

// Says whether a strip must be a whole row.
FB_INLINE bool reads_rows(const Program& program) {
  for (int i = 0; i < program.size; ++i) {
    const Op op = program.instructions[i].op;
    if (is_reduction(op) || op == Op::kRowLength) return true;
  }
  return false;
}

// Returns how many floats of scratch memory a strip needs.
FB_INLINE int64_t scratch_floats(const Program& program, int64_t count) {
  return program.size * round_up(count, kStripPadding);
}

// Evaluates a strip of `count` elements, which counts as a row. A result may be an argument's
// memory.
using Evaluate = void (*)(const Program&, const float* const* arguments, float* const* results,
                          int64_t count, float* scratch);
FB_FOR_EACH_ISA(extern const Evaluate kEvaluate)
Evaluate active_interpreter();

}  // namespace fewbits::expression
