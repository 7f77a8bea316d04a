// These back ends work on 8-bit codes that have a float32 scale for the tensor or for each channel,
// or no scale. They decode in registers or in cache, and so need no copy in floats.
#pragma once

#include <vector>

#include "expression/cpu/program.h"
#include "quant/recipe.h"
#include "quant/windows.h"

namespace fewbits::quant {

// The operands have the codes and their stored scales. Element i is in block i / period % count.
struct Activation {
  const Recipe* recipe;
  Operands operands;

  const Codec& element() const { return recipe->element->codec; }
  int64_t channels() const { return operands.blocking.blocks(); }
  int64_t period() const {
    const Blocking& b = operands.blocking;
    if (b.grid[2] > 1) return b.block[2];
    return (b.grid[1] > 1 ? b.block[1] : b.block[0] * b.sizes[1]) * b.sizes[2];
  }
};

// An elementwise expression of activations that lie alike. If the result has no recipe, it is the
// floats of its `operands.output`. It may be the memory of an argument.
struct Recoding {
  std::vector<Activation> arguments;
  Activation result;
};

// Returns how many codes of each sign stand for NaN. In an 8-bit float they are the largest.
inline int nan_codes_of(const Codec& element) {
  if (element.kind == Kind::kInteger) return 0;
  return element.infinity_code == kNoCode ? 1 : 0x7f - element.infinity_code;
}

// For `pool`, x has the blocking of the result, whose memory is `operands.output`. A maximum is a
// code, and an average is a float.
namespace cpu {
void recode(const expression::Program& program, const Recoding& recoding, int threads);
void pool(const Pooling& pooling, const Activation& x, int threads);
}  // namespace cpu

namespace cuda {
// `source` defines the program as the struct `Expression`.
void recode(const std::string& source, const Recoding& recoding, runtime::Stream& stream);
void pool(const Pooling& pooling, const Activation& x, runtime::Stream& stream);
}  // namespace cuda

}  // namespace fewbits::quant
