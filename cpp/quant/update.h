// An update is an elementwise expression that rewrites several tensors in one pass, as an
// optimizer's step does. Its arguments may be packed, and each result has its own rounding.
//
// One call takes many entries, each of which is a set of row-major tensors of one shape. The
// expression's arguments are an entry's tensors, and then its coefficients. A second expression
// works those out, once for each entry, from the entry's count and the call's numbers.
#pragma once

#include "quant/scaling.h"

namespace fewbits::quant {

struct UpdateEntry {
  static constexpr int kMostArguments = 5, kMostResults = 4;
  // Each result has this many places in the stream of random bits, from `offset` on.
  static constexpr uint64_t kStreamLength = uint64_t{1} << 38;

  // It holds floats, or codes and perhaps their scales.
  struct Memory {
    void* data;
    uint8_t* scales;
  };

  // It lies on the device if it has an address.
  struct Number {
    const float* stored;
    float value;

    FB_INLINE float read() const { return stored ? *stored : value; }
  };

  // A result may lie where an argument of its own form does.
  Memory arguments[kMostArguments], results[kMostResults];
  int64_t rows, length;
  uint64_t offset;
  Number count;
};

struct UpdateNumbers {
  static constexpr int kMost = 10;

  const uint64_t* seed;
  UpdateEntry::Number numbers[kMost];
};

// Returns the least value that a nonzero result may have, so that it cannot round down to zero.
// `least` is the least positive element. The quotient by the scale must not fall just short of it.
FB_INLINE float floor_under(float least, float scale) { return least * scale * (1 + 0x1p-20f); }

template <class F>
FB_INLINE F raised_to(F floor, F x) {
  return x == 0 ? x : Lanes<F>::at_least(x, floor);
}

}  // namespace fewbits::quant
