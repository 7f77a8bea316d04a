// A rotation multiplies each run of elements by fixed random signs and by Sylvester's Hadamard
// matrix, over the root of its length. docs/levels.md gives the order of the operations.
#pragma once

#include "numeric/lanes.h"

namespace fewbits::quant {

inline constexpr int kLongestRotation = 1024;

struct Rotation {
  int32_t length;  // a power of two, or 0 for none
  uint32_t negated[kLongestRotation / 32];

  // Bit 0 says whether element `index` of a run is negated, and the rest of its word follows.
  FB_INLINE uint32_t signs_from(uint32_t index) const { return negated[index / 32] >> index % 32; }

  // Returns the magnitude of what each element of a run of that length is multiplied by.
  static FB_INLINE float size_of(int run) {
    const int doublings = (numeric::bits_of(static_cast<float>(run)) >> 23) - 127;
    return numeric::power_of_two<float>(-(doublings / 2)) *
           (doublings % 2 == 0 ? 1.0f : 0x1.6a09e6p-1f);
  }

  // What is left of a row after its whole runs is cut into powers of two, the longest first.
  FB_INLINE int run_within(int64_t left) const {
    int run = length;
    while (run > left) run /= 2;
    return run;
  }
};

}  // namespace fewbits::quant
