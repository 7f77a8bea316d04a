// These back ends evaluate a prologue, and quantize its first result in the same pass.
#pragma once

#include "expression/cpu/program.h"
#include "quant/prologue.h"
#include "quant/recipe.h"

namespace fewbits::quant {

// This says what becomes of the first result. The operands are row-major, and have no input.
struct Conversion {
  Operation operation;
  const Recipe& recipe;
  Operands operands;

  bool measures() const {
    return measures_blocks(recipe.scaling, operands) ||
           (recipe.scaling.is_scaled &&
            marks_blocks(recipe.scaling, recipe.element->codec, operands));
  }
  bool derives_global() const {
    return recipe.scaling.has_global && !operands.given_global.is_present;
  }
};

// With no conversion, `run` stores every result. It takes only a conversion that `fuses` accepts.
namespace cpu {
bool fuses(const expression::Program& program, const Prologue& prologue,
           const Conversion& conversion);
void run(const expression::Program& program, const Prologue& prologue, const Conversion* conversion,
         int threads);
}  // namespace cpu

namespace cuda {
bool fuses(const Prologue& prologue, const Conversion& conversion);
// `source` defines the program as the struct `Expression`.
void run(const expression::Program& program, const std::string& source, const Prologue& prologue,
         const Conversion* conversion, runtime::Stream& stream);
}  // namespace cuda

}  // namespace fewbits::quant
