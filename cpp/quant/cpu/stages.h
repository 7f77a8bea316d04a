// The vector loops of CPU quantization. A chunk of elements passes through several, by way of
// buffers that stay in L1, so that formats, dtypes and blockings need no loop for each combination.
//
// Buffers are read and written in whole vectors: up to kPadding entries past the count. Tensors are
// touched exactly.
#pragma once

#include "quant/operands.h"
#include "runtime/cpu.h"

namespace fewbits::quant::cpu {

inline constexpr int kPadding = 16;

// What the element stages read besides x or the codes. All are buffers with an entry an element.
struct Factors {
  const float* scales;  // null for a plain cast
  const float* zeros;
  const float* thresholds;
  ZeroPoint zero_point;
  bool is_derived;
};

// The ordered keys of each block's highest element and of minus its lowest. Both only ever rise.
struct Keys {
  int32_t* highest;
  int32_t* lowest;  // null to measure magnitudes instead
};

struct Stages {
  void (*widen)(FloatType type, const void* tensor, int count, float* buffer);
  void (*narrow)(FloatType type, const float* buffer, int count, void* tensor);
  void (*pack)(const int32_t* buffer, int count, int bits, uint8_t* stream);
  void (*unpack)(const uint8_t* stream, int count, int bits, int32_t* buffer);

  // Eight thresholds for each counter from `first` on, in batches of kPadding counters.
  void (*draw_thresholds)(uint64_t seed, uint64_t first, int counters, float* buffer);

  // Folds each of `runs` consecutive runs of x, a tensor, into its keys.
  void (*measure)(const float* x, int length, int runs, Keys keys);
  // Stored scales as codes, and zero points, from the keys and from what was given.
  void (*choose)(const Scaling&, const Codec& element, const Operands&, float global, Keys keys,
                 int64_t first_block, int count, int32_t* scale_codes, float* zeros);
  void (*scale_values)(const Scaling&, const int32_t* codes, int count, float global,
                       float* scales);
  // Repeats each value `length` times, but the first only `head` times.
  void (*repeat)(const float* values, int head, int length, int count, float* buffer);

  void (*round)(const Codec&, const Factors&, const float* x, int count, float* y,
                int32_t* clamped);
  void (*encode)(const Codec&, const Factors&, const float* x, int count, int32_t* codes);
  void (*decode)(const Codec&, const Factors&, const int32_t* codes, int count, float* y);
};

FB_FOR_EACH_ISA(extern const Stages kStages)

}  // namespace fewbits::quant::cpu
