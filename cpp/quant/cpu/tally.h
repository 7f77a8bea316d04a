// Counts what a quantization has clipped and flushed to zero, and its error, in one pass.
#pragma once

#include <array>

#include "quant/cpu/stages.h"
#include "quant/recipe.h"
#include "quant/tally.h"

namespace fewbits::quant::cpu {

using Sums = std::array<double, kTallyLength>;

// Compares the input with the values of the codes. A quotient outside `unclipped` was clipped.
Sums tally_codes(const Recipe& recipe, const Operands& operands, Range<float> unclipped,
                 int threads);
// Compares x with y, which cannot show what was clipped.
Sums tally_values(Values x, Values y, int64_t count, int threads);

// This is an element stage. `y` is a buffer.
using TallyChunk = void (*)(const Factors&, Range<float> unclipped, Values x, const float* y,
                            int count, Sums& sums);
FB_FOR_EACH_ISA(extern const TallyChunk kTallyChunk)

}  // namespace fewbits::quant::cpu
