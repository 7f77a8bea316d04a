// The stages are the vector loops of CPU quantization. The element stages read and write the common
// dtypes and code widths in place. Anything else passes through a buffer in cache first, so that no
// loop is needed for each combination of format, dtype and blocking.
//
// Buffers are read and written in whole batches: up to kPadding entries past the count. Tensors are
// touched exactly, so an element stage takes one only if the count is a multiple of kPadding.
#pragma once

#include "quant/operands.h"
#include "runtime/cpu.h"

namespace fewbits::quant::cpu {

// An element stage takes at most this many elements, which is enough that finding their scales
// costs little.
inline constexpr int kChunk = 4096;
inline constexpr int kPadding = 64;
// Where every run of this many elements lies in one block, it has one entry among the scales.
inline constexpr int kCoarse = 16;
// This is the block length of OCP's MX formats.
inline constexpr int kMicroBlock = 32;

// The values may have any type but float64.
struct Values {
  void* data;
  FloatType type;
};

// With 4 or 8 bits this is a packed stream. With 32 it is a buffer of codes of any width.
struct Codes {
  void* data;
  int bits;
  // The tensors outgrow the caches, so whole lines may be stored past them without being read
  // first. Another thread sees those only after Stages::fence.
  bool may_bypass_cache = false;
};

// This says which elements are prefetched while those of x are converted. They come from
// Stages::streams places in turn.
struct Lookahead {
  int64_t first;  // from x's first element
  int64_t apart;  // from one stream to the next; 0 for a single stream
};

// This holds the random bits of a stage's elements.
struct Random {
  const float* first_bits;  // lifted, as numeric::FirstBits holds them
  uint64_t seed;
  uint64_t position;  // of the first element
};

// scale_values reports these facts about all of its scales.
struct ScaleFacts {
  bool are_positive;
  bool are_safe;  // their magnitudes are under the bound that it was given
};

// The element stages read these besides the values or codes.
struct Factors {
  const float* scales;  // null for a plain cast
  const float* zeros;
  Random random;
  bool is_coarse;
  ZeroPoint zero_point;
  Infinities infinities;
  bool is_ordinary;   // the blocks were measured, and no scale is zero or NaN: no quotient is NaN
  bool are_positive;  // the scales
  bool are_powers_of_two;  // the scales
  float largest;           // for keep_finite, or 0 where no scale needs it
  Lookahead lookahead;
};

// These are the ordered keys of each block's highest element and of minus its lowest. Both only
// ever rise.
struct Keys {
  int32_t* highest;
  int32_t* lowest;  // null to measure magnitudes instead
};

struct Stages {
  int streams;

  void (*widen)(FloatType type, const void* tensor, int count, float* buffer);
  void (*narrow)(FloatType type, const float* buffer, int count, void* tensor);
  void (*pack)(const int32_t* buffer, int count, int bits, uint8_t* stream);
  void (*unpack)(const uint8_t* stream, int count, int bits, int32_t* buffer);

  // Draws the first bits of eight elements for each counter from `first` on, in batches of up to 16
  // counters. That leaves the memory idle, so it prefetches those elements and the cache lines of
  // any results.
  void (*draw_first_bits)(uint64_t seed, int random_bits, uint64_t first, int counters,
                          float* buffer, Values x, Values y);

  // Folds each of `runs` consecutive runs of a tensor into its keys.
  void (*measure)(Values x, int length, int runs, Keys keys);
  // Chooses the codes of the scales, and the zero points, from the keys and from what was given.
  void (*choose)(const Scaling&, const Codec& element, const Operands&, float global, Keys keys,
                 int64_t first_block, int count, int32_t* scale_codes, float* zeros);
  ScaleFacts (*scale_values)(const Scaling&, const int32_t* codes, int count, float global,
                             float safe, float* scales);
  // Repeats each value `length` times, but the first only `head` times.
  void (*repeat)(const float* values, int head, int length, int count, float* buffer);
  // Applies raised_to to exactly `count` values.
  void (*raise)(float floor, int count, float* values);

  void (*round)(const Codec&, const Factors&, Values x, int count, Values y, uint8_t* clamped);
  void (*encode)(const Codec&, const Factors&, Values x, int count, Codes codes);
  void (*decode)(const Codec&, const Factors&, Codes codes, int count, Values y);

  // Does all the stages at once, from bfloat16 to 8-bit codes with an e8m0 scale for each
  // kMicroBlock. Returns how many of the first blocks it has done, which may be none.
  int (*quantize_microscaled)(const Scaling&, const Codec&, const void* x, int blocks, Lookahead,
                              Codes codes, uint8_t* scale_codes);
  void (*fence)();
};

FB_FOR_EACH_ISA(extern const Stages kStages)

}  // namespace fewbits::quant::cpu
