// This file declares the loops of the direct kernel (direct.h), and their arguments.
#pragma once

#include "gemm/cpu/panel_job.h"

namespace fewbits::gemm::cpu {

// A slice of this many filters is a cache line of the narrowest results.
inline constexpr int kSliceFilters = 64;

// These columns of a copy come from pixels that are evenly spaced in a line, or else are padding.
struct ColumnRun {
  int first, count;
  int64_t offset, step;  // These count bytes. The offset may be kPadding.
};

// Copies one line of pixels into planes, each of which has one vector of words for each column. A
// word holds neighbouring channels, or with `joins_lines` one channel of several lines.
struct LineCopy {
  Storage storage;
  int per_word;  // It is 1 for floats.
  bool joins_lines;
  uint8_t flip;             // Each byte is XORed with this.
  int32_t zeros;            // This is a word of zero points, after the flip.
  const uint8_t* lines[4];  // A line of padding is null.
  int line_count;           // Any further places in a word may hold anything.
  const uint8_t* end;       // Nothing may be read from here on.
  const ColumnRun* runs;
  const int32_t* plane_offsets;  // Each plane starts this many bytes into a pixel.
  int run_count, planes;
  Rows<int32_t> out;  // Its rows are the planes.
};

// This says what a vector of filters reads from a column.
enum class Reading {
  kWhole,      // Each filter has its own word.
  kBroadcast,  // All have the same word.
  kPicked,     // Lane l has word picks[l] + place.
};

// A bundle is up to kMostBundleTaps words of a filter, whose taps meet neighbouring columns. One
// read of a column serves them all.
inline constexpr int kMostBundleTaps = 3;
struct Bundle {
  int32_t weights;       // This is the offset of its first word's weights.
  int32_t column, word;  // These are the offsets of its first column, and of its word in that.
  int32_t place;         // This is that word's place in its group.
};

// sums[line * pixels + pixel][lane] is the sum of x * weight over a filter's words, where x is read
// from inputs + line * line_step, `pixel` columns after the word's own. The loop reads and writes
// up to kMostTilePixels past a line's last pixel.
struct DirectSums {
  static constexpr int kMostTilePixels = 8, kPitch = kSliceFilters + kSpareWords;
  int per_word;
  Reading reading;
  const int32_t* inputs;
  int64_t line_step;
  const int32_t *picks, *weights;
  // The bundles of n taps run from starts[n - 1] to starts[n].
  const Bundle* starts[kMostBundleTaps + 1];
  int64_t tap_step;  // The weights of a bundle's taps are this far apart.
  int lines, pixels, words;
  int32_t zeros;  // This word of zero points is subtracted from each x.
  int32_t* sums;
  PrefetchRange upcoming;
};

// These are the sums of one line of a depthwise 3 x 3 filter on bytes, with a step of 1 or 2. The
// loop reads the input in place, a whole vector of channels at a time.
struct SlidingSums {
  int per_word;
  uint8_t flip;
  int32_t zeros;
  const uint8_t* lines[3];  // Each points to the first channel, and a line of padding is null.
  int64_t stride;           // This is the input's, in bytes.
  int32_t first,
      extent;  // The first pixel's first tap meets this pixel of a line, which has so many.
  int step, pixels, vectors;
  Rows<const int32_t> weights;  // Its rows are vectors of filters.
  int64_t ahead;                // The input is prefetched this many bytes on.
  int32_t* sums;                // They have the pitch of DirectSums.
};

struct DirectLoops {
  void (*copy_line)(const LineCopy&);
  // Makes each word from `per_word` rows of whole floats, which `rows` names. -1 stands for zeros.
  void (*join_rows)(const float* values, const int32_t* rows, int per_word, int words,
                    int32_t* out);
  void (*add_taps)(const DirectSums&);
  void (*slide)(const SlidingSums&);
};

}  // namespace fewbits::gemm::cpu
