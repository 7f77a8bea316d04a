// This file declares the arguments of the panel kernel's loops.
#pragma once

#include "gemm/cpu/format.h"

namespace fewbits::gemm::cpu {

// A micro-kernel multiplies kTileRows rows by one panel, over a chunk of K. On Zen 4 at 4096^2,
// chunks of 256 to 1024 words are equally fast. The pitch also keeps rows in different cache sets.
inline constexpr int kTileRows = 6;
inline constexpr int kChunkWords = 512;
inline constexpr int kRowPitch = kChunkWords + kSpareWords;

// A tile register of AMX has this many rows, and this many words in each.
inline constexpr int kTileSide = 16;

// AMX flushes subnormal numbers. It meets none unless a bfloat16 is tiny, which is under 2^-48 but
// not 0.
inline constexpr float kTinyBound = 0x1p-48f;

enum class Arithmetic {
  kFloat,
  kInteger,    // The sums are int32, and wrap around.
  kScaled,     // Each segment of K has an integer sum, which is scaled and added in float32.
  kHalfwords,  // The words hold two 16-bit digits on every set, and the sums are int32.
  kBfloat16,   // The sums are float32. Only AMX has this.
};

// These are the quantization parameters of each segment of K. They are indexed [row][segment] for
// the rows, and [segment][lane] for a panel. One side's zero point is multiplied by the other
// side's totals.
struct QuantParams {
  int32_t* zeros;  // It is null if all zero points are 0.
  // Each is the sum of a segment's integers. For rows, the zero point is subtracted first.
  int32_t* totals;
  float* scales;
  int64_t pitch;
};

// This is memory that will be read soon. Each tile prefetches its share of the rows, at most
// kTileRows of them, while it is multiplied.
struct PrefetchRange {
  Rows<const uint8_t> rows;
  int row_count, bytes;
};

// sums[row][lane] = sum over words of rows[row][word] * panel[word][lane]
struct PanelProduct {
  Arithmetic arithmetic;
  Rows<const int32_t> rows;
  bool rows_are_signed, lanes_are_signed;
  // The counts are multiples of kTileRows and of a vector, and there are at most
  // VectorLoops::panel_lanes. With AMX these two and `words` are multiples of kTileSide.
  int row_count, lanes;
  Rows<const int32_t> panel;  // Only floats may have a pitch other than `lanes`.
  int words, segment_words;
  QuantParams row_params, lane_params;
  bool row_zeros_are_equal, lane_zeros_are_equal;
  Rows<int32_t> sums;  // Float sums are stored here as their bits.
  bool accumulate;
  // Under Arithmetic::kBfloat16, these mark the rows and lanes that have had a tiny number so far.
  // They are null if none has.
  const int32_t *tiny_rows, *tiny_lanes;
  PrefetchRange upcoming[3];  // Any may be empty. Only AMX reads the last.
};

}  // namespace fewbits::gemm::cpu
