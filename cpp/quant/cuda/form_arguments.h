// These are the arguments of the kernels in forms.cuh, and the layout of their shared memory.
#pragma once

#include "quant/cuda/arguments.h"
#include "quant/forms.h"

namespace fewbits::quant::cuda {

inline constexpr int kFormWarps = kThreads / 32;
// Each warp of a block has its own key for the tensor, and these lie in different cache lines.
inline constexpr int kTensorKeyPitch = 32, kTensorKeys = kFormWarps * kTensorKeyPitch;
// HiF8 rounds by a float's exponent and four bits of its mantissa, in 40 binades.
inline constexpr int kHiFloat8Entries = 40 * 16;

struct FormArguments {
  static constexpr const char* kName = "FormArguments";

  Forms forms;
  // Each key starts at zero, and is raised to the bits of a magnitude.
  uint32_t* line_keys[2];
  uint32_t* tensor_keys[2];
};

struct LineScale {
  float scale, largest;
};

// This follows the tile in shared memory.
struct FormTables {
  LineScale lines[2][kFormTile];
  float cells[kFormTile / kFormSpan][kFormTile / kFormSpan];  // the largest of each 16 x 16
  float value_of_code[2][256];
  float tallies[2][kCounted][kFormWarps];
  uint8_t hifloat8_codes[kHiFloat8Entries];
};

// Each 16 rows are followed by 16 bytes, so that the spans of a column lie in different banks.
FB_INLINE constexpr int tile_offset(int row, int column, int element_bytes) {
  return (row * kFormTile + column) * element_bytes + row / kFormSpan * 16;
}

}  // namespace fewbits::quant::cuda
