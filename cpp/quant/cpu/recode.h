// The vector loops of recoding move a strip of an activation to or from a buffer of floats.
#pragma once

#include "quant/cpu/stages.h"

namespace fewbits::quant::cpu {

// A few strips of floats fit in L1, and the loads of one are all in flight together.
inline constexpr int kStrip = 512;

struct Strip {
  const Codec* element;
  const Scaling* scaling;
  uint8_t* codes;
  int count;  // It is a multiple of kPadding.
  // Element i has the entry i & mask of each of these.
  const float *scales, *zeros, *inverses;
  int mask;
  bool are_moderate, are_ordinary;  // ChannelScales explains these.
};

struct StripLoops {
  void (*decode)(const Strip&, float* values);
  void (*encode)(const Strip&, const float* values);
  // Replaces each code by that entry of 256. It is null where that is no quicker than arithmetic.
  void (*look_up)(const uint8_t* table, const uint8_t* codes, int64_t count, uint8_t* results);
};

FB_FOR_EACH_ISA(extern const StripLoops kStripLoops)

}  // namespace fewbits::quant::cpu
