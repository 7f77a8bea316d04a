// The loops that are built once for each instruction set (isa/), and what they are handed.
//
// They all count K in 32-bit words. A word holds one float, or as many integers as the set's dot
// product takes at once: four bytes with VNNI or NEON, else two 16-bit numbers.
#pragma once

#include "gemm/problem.h"
#include "runtime/cpu.h"

namespace fewbits::gemm::cpu {

// Whole vectors are written, so every output row needs this many words to spare after its end.
inline constexpr int kSpareWords = 16;

// A micro-kernel multiplies kTileRows rows by one panel, over a chunk of K. On Zen 4 at 4096^2,
// chunks of 256 to 1024 words are equally fast. The pitch also keeps rows in different cache sets.
inline constexpr int kTileRows = 6;
inline constexpr int kChunkWords = 512;
inline constexpr int kRowPitch = kChunkWords + kSpareWords;

template <class T>
struct Rows {
  T* data;
  int64_t pitch;  // in elements; 0 repeats one row

  FB_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  FB_INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {data + row * pitch + column, pitch};
  }
  FB_INLINE operator Rows<const T>() const { return {data, pitch}; }
};

// An element type, made ready for decoding.
struct Format {
  enum class Decoder { kNone, kFloat32, kBfloat16, kFloat16, kInteger, kTable };
  Decoder decoder;
  int bits;
  bool is_signed;  // of an integer
  int fraction;
  float factor;  // by which `decode` multiplies every value

  // Of a table: each code's value, repeated to fill the array, and those values' bits in the pieces
  // that the instruction set looks up.
  bool fits_bfloat16;
  bool is_mirrored;  // codes 129 to 255 are the negatives of 1 to 127
  bool is_e8m0;
  bool has_fields;  // FieldsLookup can take it
  alignas(64) float values[256];
  alignas(64) uint8_t pieces[4 * 256];
};

// The signs that a dot product instruction needs of its two operands.
enum class Signs { kAny, kOpposite, kBothSigned };

// How bytes become the integers of a word. A byte of the wrong sign has its top bit flipped, which
// moves the zero point by 128.
struct IntegerForm {
  bool is_signed;  // once flipped
  bool flip;
  int16_t offset = 0;  // subtracted from each integer. Only a word of two has room for that

  FB_INLINE int shift() const { return !flip ? 0 : is_signed ? -128 : 128; }
};

enum class Arithmetic {
  kFloat,
  kInteger,  // int32 sums, which wrap
  kScaled,   // an integer sum for each segment of K, scaled and added in float32
};

// Numbers that hold for one segment of K. They are indexed [row][segment] for the rows, and
// [segment][lane] for a panel. A zero point counts only with the other side's totals.
struct Terms {
  int32_t* zeros;   // null where all are 0
  int32_t* totals;  // the sum of the integers; for rows, of the integers less their zero point
  float* scales;
  int64_t pitch;
};

// Memory that is about to be needed. While a tile is multiplied, its share of the rows is
// prefetched: at most kTileRows of them.
struct Upcoming {
  Rows<const uint8_t> rows;
  int row_count, bytes;
};

// sums[row][lane] = sum over words of rows[row][word] * panel[word][lane]
struct PanelProduct {
  Arithmetic arithmetic;
  Rows<const int32_t> rows;
  bool rows_are_signed;
  int row_count;  // a multiple of kTileRows
  const int32_t* panel;
  int lanes;  // whole vectors, up to Kernels::panel_lanes
  int words, segment_words;
  Terms row_terms, lane_terms;
  bool row_zeros_are_equal, lane_zeros_are_equal;
  Rows<int32_t> sums;  // or the bits of floats
  bool accumulate;
  Upcoming upcoming[2];  // either may be empty
};

// sums[token][row] = sum over k of tokens[token][k] * weights[row][k], for a few tokens. Lanes run
// along K, and the weights are decoded in registers from where they lie.
inline constexpr int kDotTokens = 4;

struct DotProducts {
  Rows<const uint8_t> weights;
  int rows;
  int32_t k;
  Rows<const int32_t> tokens;  // zeros follow, to the end of a step and of kDotTokens
  int token_count;
  bool tokens_fit_bfloat16;
  Rows<int32_t> sums;
};

// What a block along K is a whole number of.
enum class BlockLength { kRow, kSteps, kLanes };

// A weight stands for (value - zero) * scale. Lane l of step s reads both at index
// first_blocks[s] + lane_blocks[s * lanes + l] of its row.
struct BlockScales {
  Rows<const float> scales, zeros;  // zeros.data may be null
  const int32_t* first_blocks;
  const int32_t* lane_blocks;
  Rows<const uint8_t> upcoming;  // the next call's scales, to prefetch
  BlockLength length;
  // In place of `zeros`, where Kernels::takes_packed_zeros: those of 4-bit integers as they are
  // stored, for one token and blocks of 32 or more.
  Rows<const uint8_t> packed_zeros;
};

enum class Combine { kAssign, kSubtract, kMultiply };

// A matrix cut in four: the upper left, upper right, lower left and lower right.
template <class T>
using Quarters = Rows<T>[4];

// Part of D, on its way through the epilogue. Absent rows have null data.
struct Results {
  Rows<int32_t> sums;  // overwritten
  bool are_integers;
  int rows, columns;
  Rows<const float> row_factors;
  const float* column_factors;
  const float* bias;  // -0 where there is none
  Rows<const float> c, d_scales, d_zero_points;
  Rows<uint8_t> destination;  // without one, the bit patterns are left in `sums`
};

struct Kernels {
  int lanes;  // words in a vector
  int panel_lanes;
  int integers_per_word;
  Signs signs;
  bool has_masked_loads;  // so that part of a vector loads as quickly as a whole one
  bool takes_packed_zeros;

  void (*prepare_format)(const Element&, Format&);
  void (*decode)(const Format&, Rows<const uint8_t>, int rows, int count, Rows<float> out);
  // Element j of a row meets entry (skipped + j) / run of that row.
  void (*combine)(Combine, Rows<const float> entries, int32_t run, int32_t skipped, int rows,
                  int count, Rows<float> values);

  // Integers of under 8 bits to bytes.
  void (*unpack)(int bits, bool is_signed, Rows<const uint8_t>, int rows, int count, Rows<uint8_t>);
  // Bytes to words. Zeros fill the last vector.
  void (*fill_words)(IntegerForm, Rows<const uint8_t>, int rows, int count, Rows<uint8_t> out);
  // out[j] has the bytes of column j of four rows.
  void (*interleave_bytes)(Rows<const uint8_t>, int rows, int count, int32_t* out);
  // In whole squares of `lanes` words a side.
  void (*transpose)(Rows<const int32_t>, int rows, int columns, Rows<int32_t> out);
  // out[row][segment] is the sum of the segment's integers.
  void (*add_up)(bool is_signed, Rows<const int32_t>, int rows, int words, int segment_words,
                 Rows<int32_t> out);

  // The additions of strassen.cpp, on quarters of that many rows and words.
  void (*add_row_quarters)(const Quarters<const int32_t>&, int rows, int words,
                           const Quarters<int32_t>& out);
  void (*add_panel_quarters)(const Quarters<const int32_t>&, int words,
                             const Quarters<int32_t>& out);
  void (*add_quarter_products)(const Quarters<const int32_t>& products, int rows, int words,
                               bool keeps_last, const Quarters<int32_t>& sums);

  void (*multiply_panel)(const PanelProduct&);
  // That and `finish` in one pass, which stores no sums. If it returns false it has done nothing.
  bool (*multiply_and_finish)(const PanelProduct&, const Problem&, const Results&);

  void (*dot_integers)(const DotProducts&, IntegerForm);
  // A lane of dot_floats takes this many codes in a row, so tokens must come from deal_tokens.
  int (*codes_per_lane)(const Format&);
  void (*deal_tokens)(int codes_per_lane, float* tokens, int64_t count);
  // Whether no product of two such numbers, or sum of a few, overflows or vanishes. With a single
  // token dot_floats applies scales last, and needs that of both the token and the format.
  bool (*are_moderate)(const float* values, int64_t count);
  void (*dot_floats)(const DotProducts&, const Format&, const BlockScales&);

  void (*finish)(const Problem&, const Results&);
};

FB_FOR_EACH_ISA(extern const Kernels kKernels)

}  // namespace fewbits::gemm::cpu
