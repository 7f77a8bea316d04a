// The vector loops of pooling take their work in this form.
#pragma once

#include "quant/operands.h"
#include "quant/windows.h"
#include "runtime/cpu.h"

namespace fewbits::quant::cpu {

struct PoolingJob {
  Pooling pooling;
  Codec element;
  int nan_codes;
  const uint8_t* codes;
  void* output;
  FloatType output_type;
  const Window* columns;  // There is one for each result along the width.
  // Result i has the entry i / period % channels of each of the arrays.
  int64_t period, channels;
  const float *scales, *zeros;
  const uint8_t* flips;  // These have all bits set where the scale is negative.
  bool is_safe;          // No value needs keep_finite.
};

// Works out the lines [first, end) of results. A line holds the width and the inner axis.
using PoolLines = void (*)(const PoolingJob&, int64_t first, int64_t end);
FB_FOR_EACH_ISA(extern const PoolLines kPoolLines)

}  // namespace fewbits::quant::cpu
