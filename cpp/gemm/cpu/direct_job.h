// This file declares the loops of the direct kernel (direct.h), and their arguments.
#pragma once

#include "gemm/cpu/format.h"

namespace fewbits::gemm::cpu {

// These columns of a copy come from pixels that are evenly spaced in a line, or else are padding.
struct ColumnRun {
  int first, count, column_step;
  int64_t offset, step;  // These count bytes. The offset may be kPadding.
};

// Copies one line of pixels into planes, each of which has one vector of words for each column. A word
// holds neighbouring channels, or with `joins_lines` one channel of several lines.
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
  kPicked,     // Lane l has word picks[l] + places[word].
};

// sums[line * pixels + pixel][lane] = sum over words of x * weights[word][lane], where x is read at
// inputs + line * line_step + offsets[word], `pixel` columns on. The loop reads and writes up to
// kMostTilePixels past a line's last pixel.
struct DirectSums {
  static constexpr int kMostTilePixels = 8;
  int per_word;
  Reading reading;
  const int32_t* inputs;
  int64_t line_step;
  const int32_t *offsets, *picks, *places;
  const int32_t* weights;
  int lines, pixels, words;
  int32_t zeros;  // This word of zero points is subtracted from each x.
  Rows<int32_t> sums;
};

struct DirectLoops {
  void (*copy_line)(const LineCopy&);
  // Makes each word from `per_word` rows of whole floats, which `rows` names. -1 stands for zeros.
  void (*join_rows)(const float* values, const int32_t* rows, int per_word, int words, int32_t* out);
  void (*add_taps)(const DirectSums&);
};

}  // namespace fewbits::gemm::cpu
