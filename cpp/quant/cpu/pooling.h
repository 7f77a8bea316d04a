// The vector loops of pooling take their work in this form.
#pragma once

#include "quant/operands.h"
#include "quant/windows.h"
#include "runtime/cpu.h"

namespace fewbits::quant::cpu {

// The tables of a row go on for this many entries, which is as far as a vector can pass its end.
inline constexpr int kRowPadding = 128;
// Codes are fetched at least this many bytes ahead.
inline constexpr int64_t kPoolingLead = 8192;

struct PoolingJob {
  Pooling pooling;
  Codec element;
  int nan_codes;
  const uint8_t* codes;
  void* output;
  FloatType output_type;
  const Window* windows[3];  // Each axis has one for each of its results.
  int64_t lead;              // Codes are fetched this many bytes ahead of a tap.
  // Result i has the entry i / period % channels of each of the arrays.
  int64_t period, channels;
  const float *scales, *zeros;
  const uint8_t* flips;  // These have all bits set where the scale is negative.
  bool is_usual;         // No value needs keep_finite, and the zero points are integers.
  // Only the loop along the width reads these.
  bool is_padded;  // Some window reaches past an end of its row.
  const uint8_t*
      inside;  // It has a byte for each place of a padded row, which is 0 outside the row.
  const float* column_divisors;  // These are the width's factors of each result's divisor.
};

// Works out the lines [first, end) of results. A line holds the width and the inner axis.
using PoolLines = void (*)(const PoolingJob&, int64_t first, int64_t end);
FB_FOR_EACH_ISA(extern const PoolLines kPoolAlongChannels)
FB_FOR_EACH_ISA(extern const PoolLines kPoolAlongWidth)

// Works out the outer indices [first, end), where there is no inner axis. Its vectors take a
// multiple of kLeastPlanes of them.
inline constexpr int64_t kLeastPlanes = 16;
void pool_across_planes(const PoolingJob&, int64_t first, int64_t end);

}  // namespace fewbits::quant::cpu
