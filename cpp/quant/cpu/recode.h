// The vector loops of recoding take a strip of elements from codes or floats to codes or floats.
#pragma once

#include "quant/cpu/stages.h"

namespace fewbits::quant::cpu {

inline constexpr int kStripMultiple = 128;
// Codes are fetched this many bytes ahead.
inline constexpr int kAhead = 4096;

// This holds one activation's part of a strip.
struct Strip {
  const Codec* element;
  const Scaling* scaling;
  ZeroPoint zero_point;
  uint8_t* codes;
  // Element i has the entry (first_entry + i) % cycle of each of these. They go on past the
  // cycle for kStripMultiple entries, and it is at least that long. If it is 0, there is one entry.
  const float *scales, *zeros, *inverses;
  int64_t first_entry, cycle;
  bool are_moderate, are_ordinary;  // ChannelScales explains these.
};

// A pass adds its terms, clamps the sum and encodes it, all in registers.
struct Pass {
  static constexpr int kMostTerms = 2;

  int64_t count;  // It is a multiple of kStripMultiple.
  int term_count;
  Strip terms[kMostTerms];
  Strip result;
  // With no terms the pass reads these, and if the result has no element it writes them.
  float* floats;
  // The remaining fields serve only a result of integers.
  bool has_floor, has_ceiling;
  float floor, ceiling;
  bool is_bounded;  // The terms are integers under moderate scales, and every quotient fits an
                    // int32.
};

struct StripLoops {
  void (*run)(const Pass&);
};

struct TableLoops {
  // Replaces each code by that entry of 256.
  void (*look_up)(const uint8_t* table, const uint8_t* codes, int64_t count, uint8_t* results);
  bool looks_up_in_vectors;
};

FB_FOR_EACH_ISA(extern const StripLoops kStripLoops; extern const TableLoops kTableLoops)

}  // namespace fewbits::quant::cpu
