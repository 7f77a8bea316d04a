// These are the vector loops of the procedure for levels, and of rotations. Like the other stages,
// they read and write their buffers up to kPadding entries past the count.
#pragma once

#include "quant/cpu/stages.h"
#include "quant/micro_exponents.h"
#include "quant/rotation.h"

namespace fewbits::quant::cpu {

// Each array has an entry for each finest block of a chunk.
struct FinestBlocks {
  const Operands* operands;
  int64_t first;
  int count;
  Keys keys;
  Ideal<float*> ideal;
};

// A null array is one that the scheme has no use for.
using FactorArrays = BlockFactors<float*>;

struct MicroScaling {
  MicroExponent levels[2];  // from the finer to the coarser
  uint8_t* codes[2];
  const float* reaches;   // There is one for each finest block.
  const float* inverses;  // There is one for each block of the top level,
  int top_shift;          // which has 2^top_shift elements.
  float over_step, most;  // An element counts steps, up to `most`.
  int32_t sign_bit;
};

// Stores the micro-exponents and the codes of one chunk of elements.
using EncodeMicro = void (*)(const MicroScaling&, Values x, int count, Codes);

struct LevelStages {
  // Fills the ideal scales and biases.
  void (*fit)(const Nesting&, const Codec& element, const FinestBlocks&);
  // `products` has those of the levels above on entry, and this level's afterwards.
  void (*choose_upper)(const Nesting&, const Level&, const Codec& element, const float* reaches,
                       int count, int32_t* codes, float* products);
  // The scales and biases of `factors` are used as those products are.
  void (*choose_finest)(const Nesting&, const Codec& element, const FinestBlocks&,
                        const FactorArrays& factors, int32_t* scale_codes, int32_t* bias_codes);
  void (*multiply_level)(const Level&, const int32_t* codes, int count, float* products);

  // These two work in place, with factors for each element.
  void (*to_elements)(const Nesting&, const FactorArrays&, int count, float* values);
  void (*from_elements)(const Nesting&, const FactorArrays&, float largest, int count,
                        float* values);

  // Replaces scales by their reciprocals. It fails if one is out of bounds, unless it is that of
  // zeros.
  bool (*invert)(const Nesting&, const float* reaches, float least, float most, int count,
                 float* scales);
  // Returns the loop for micro-exponents over runs of these lengths, or null if there is none.
  EncodeMicro (*micro_encoder)(FloatType, const int64_t* runs, int levels, bool ties_away);

  // Rotates each `run` elements of x into `values`, which may be the same. `factors` repeats a
  // run's to fill at least kPadding entries.
  void (*rotate)(const float* factors, int run, bool is_inverse, Values x, int64_t count,
                 float* values);
  // Stops each finite value at that magnitude.
  void (*limit)(float largest, int64_t count, float* values);
};

FB_FOR_EACH_ISA(extern const LevelStages kLevelStages)

}  // namespace fewbits::quant::cpu
