// This file declares the loops that are built once for each instruction set (isa/), and their
// arguments.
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

// A Format holds what the decoders need to know about an element type.
struct Format {
  enum class Decoder { kNone, kFloat32, kBfloat16, kFloat16, kInteger, kTable };
  Decoder decoder;
  int bits;
  bool is_signed;  // This and `fraction` describe an integer or a fixed-point number.
  int fraction;
  float factor;  // `decode` multiplies every value by this.

  // The rest describes a lookup table. `values` has each code's value, repeated to fill the array.
  // `pieces` has the bits of those values, split up as the instruction set's shuffles need them.
  bool fits_bfloat16;
  bool is_mirrored;      // Codes 129 to 255 are the negatives of codes 1 to 127.
  int32_t pattern_step;  // If not 0, the bits of the values of codes 1 to 254 rise by this much.
  bool has_fields;       // FieldsLookup can decode this table.
  alignas(64) float values[256];
  alignas(64) uint8_t pieces[4 * 256];
};

// These are the signs that a dot product instruction can require of its two operands.
enum class Signs { kAny, kOpposite, kBothSigned };

// This says how bytes become the integers of a word. A byte of the wrong sign has its top bit
// flipped, which moves the zero point by 128.
struct IntegerForm {
  bool is_signed;  // This is the sign after any flip.
  bool flip;
  // This is subtracted from each integer. Only 16-bit integers have room for it.
  int16_t offset = 0;

  FB_INLINE int shift() const { return !flip ? 0 : is_signed ? -128 : 128; }
};

enum class Arithmetic {
  kFloat,
  kInteger,  // The sums are int32, and wrap around.
  kScaled,   // Each segment of K has an integer sum, which is scaled and added in float32.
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
  bool rows_are_signed;
  int row_count;  // a multiple of kTileRows
  const int32_t* panel;
  int lanes;  // It is a whole number of vectors, up to Kernels::panel_lanes.
  int words, segment_words;
  QuantParams row_params, lane_params;
  bool row_zeros_are_equal, lane_zeros_are_equal;
  Rows<int32_t> sums;  // Float sums are stored here as their bits.
  bool accumulate;
  PrefetchRange upcoming[2];  // Either may be empty.
};

// The GEMV kernel computes sums[token][row] = sum over k of tokens[token][k] * weights[row][k], for
// a few rows of A (tokens). Lanes run along K, and the weights are read in place and decoded in
// registers.
inline constexpr int kGemvTokens = 4;

struct GemvJob {
  Rows<const uint8_t> weights;
  int rows;
  int32_t k;
  // They are padded with zeros to a whole step, and to kGemvTokens rows.
  Rows<const int32_t> tokens;
  int token_count;
  bool tokens_fit_bfloat16;
  Rows<int32_t> sums;
};

// A block along K is a whole row, a multiple of a step, or a multiple of one lane's codes.
enum class BlockLength { kRow, kSteps, kLanes };

// A weight stands for (value - zero) * scale. Lane l of step s reads both at index
// first_blocks[s] + lane_blocks[s * lanes + l] of its row.
struct BlockScales {
  Rows<const float> scales, zeros;  // zeros.data may be null.
  const int32_t* first_blocks;
  const int32_t* lane_blocks;
  Rows<const uint8_t> upcoming;  // These are the next call's scales, which are prefetched.
  BlockLength length;
  // Where Kernels::takes_packed_zeros is set, this replaces `zeros` for one token and blocks of 32
  // or more. It holds 4-bit zero points as they are stored.
  Rows<const uint8_t> packed_zeros;
};

// A level of one bit for each few codes, such as HiF4's and MX9's, is read in place: as floats it
// would take more memory than the codes do. Its rows must have 8 bytes to spare.
struct MicroLevel {
  Rows<const uint8_t> bits;  // The data is null if there is no such level.
  int run;                   // It is a power of two.
  float values[2];
};

// The first level's runs are shorter than a lane's codes, and the second's are not. `blocks` has
// the product of the levels above them.
struct MicroScales {
  MicroLevel levels[2];
  BlockScales blocks;
};

enum class Combine { kAssign, kAdd, kSubtract, kMultiply };

// The quarters of a matrix are in the order upper left, upper right, lower left, lower right.
template <class T>
using Quarters = Rows<T>[4];

// This is a block of D with its epilogue operands. An absent operand has null data.
struct Results {
  Rows<int32_t> sums;  // The epilogue overwrites them.
  bool are_integers;
  int rows, columns;
  Rows<const float> row_factors;
  const float* column_factors;
  const float* bias;  // It is filled with -0 if there is no bias.
  Rows<const float> c, d_scales, d_zero_points;
  Rows<uint8_t> destination;  // If it is null, the results' bits are left in `sums`.
};

struct Kernels {
  int lanes;  // A vector has this many words.
  int panel_lanes;
  int integers_per_word;
  Signs signs;
  bool has_masked_loads;  // If so, part of a vector loads as quickly as a whole one.
  bool takes_packed_zeros;

  void (*prepare_format)(const Element&, Format&);
  void (*decode)(const Format&, Rows<const uint8_t>, int rows, int count, Rows<float> out);
  // Combines element j of each row with entry (skipped + j) / run of that row.
  void (*combine)(Combine, Rows<const float> entries, int32_t run, int32_t skipped, int rows,
                  int count, Rows<float> values);
  // Decodes a stream of integers of 2, 4, 6 or 8 bits, and multiplies each `run` of them by a
  // factor. The run is a power of two. It may read 4 bytes past the stream's end.
  void (*decode_under)(const Format&, const uint8_t* stream, int count, const float* factors,
                       int run, float* out);

  // Widens integers of under 8 bits to bytes.
  void (*unpack)(int bits, bool is_signed, Rows<const uint8_t>, int rows, int count, Rows<uint8_t>);
  // Converts bytes to words, and pads the last vector with zeros.
  void (*fill_words)(IntegerForm, Rows<const uint8_t>, int rows, int count, Rows<uint8_t> out);
  // Gathers the bytes of column j of four rows into out[j].
  void (*interleave_bytes)(Rows<const uint8_t>, int rows, int count, int32_t* out);
  // Transposes whole squares of `lanes` words a side.
  void (*transpose)(Rows<const int32_t>, int rows, int columns, Rows<int32_t> out);
  // out[row][segment] is the sum of the segment's integers.
  void (*add_up)(bool is_signed, Rows<const int32_t>, int rows, int words, int segment_words,
                 Rows<int32_t> out);

  // These do the additions of strassen.cpp, on quarters of that many rows and words.
  void (*add_row_quarters)(const Quarters<const int32_t>&, int rows, int words,
                           const Quarters<int32_t>& out);
  void (*add_panel_quarters)(const Quarters<const int32_t>&, int words,
                             const Quarters<int32_t>& out);
  void (*add_quarter_products)(const Quarters<const int32_t>& products, int rows, int words,
                               bool keeps_last, const Quarters<int32_t>& sums);

  void (*multiply_panel)(const PanelProduct&);
  // Does multiply_panel and finish in one pass, which stores no sums. If it returns false, it has
  // done nothing.
  bool (*multiply_and_finish)(const PanelProduct&, const Problem&, const Results&);

  void (*gemv_integers)(const GemvJob&, IntegerForm);
  // Returns how many consecutive codes a lane of gemv_floats takes. permute_tokens puts the tokens
  // in the matching order.
  int (*codes_per_lane)(const Format&);
  void (*permute_tokens)(int codes_per_lane, float* tokens, int64_t count);
  // Returns whether products of two such numbers, and short sums of them, can neither overflow nor
  // underflow. With a single token, gemv_floats applies the scales last, and needs this of both the
  // token and the format.
  bool (*are_moderate)(const float* values, int64_t count);
  void (*gemv_floats)(const GemvJob&, const Format&, const BlockScales&);
  void (*gemv_microscaled)(const GemvJob&, const Format&, const MicroScales&);
  // Adds each row's dot product with `other`, which is padded with zeros, to its entry of `sums`.
  void (*add_dot_products)(Rows<const float>, int rows, int count, const float* other, float* sums);

  void (*finish)(const Problem&, const Results&);
  // Replaces the sums by Y, as floats.
  void (*finish_in_place)(const Problem&, const Results&);
};

FB_FOR_EACH_ISA(extern const Kernels kKernels)

}  // namespace fewbits::gemm::cpu
