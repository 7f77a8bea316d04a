// This file declares the loops that are built once for each instruction set (isa/).
//
// They all count K in 32-bit words. A word holds one float, two bfloat16, or as many integers as
// the set's dot product takes at once: four bytes with VNNI or NEON, else two 16-bit numbers.
#pragma once

#include "gemm/cpu/direct_job.h"
#include "gemm/cpu/gemv_job.h"
#include "gemm/cpu/panel_job.h"
#include "gemm/problem.h"
#include "runtime/cpu.h"

namespace fewbits::gemm::cpu {

enum class Combine { kAssign, kAdd, kSubtract, kMultiply };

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
  const int32_t* places;  // If it is not null, it says which row of `destination` each row goes to.

  FB_INLINE uint8_t* destination_of(int row) const {
    return destination[places ? places[row] : row];
  }
};

// These are the scales, zero points and biases of some rows of codes, which all have one entry for
// each `run` columns. The last two may have null data.
struct BlockEntries {
  Rows<const float> scales, zeros, biases;
  int32_t run;
};

// An integer that is cut in two has a low digit, which is a signed byte, and a high one.
enum class Digit { kWhole, kLow, kHigh };

// These loops depend only on the width of the vectors.
struct VectorLoops {
  int lanes;  // A vector has this many words.
  int panel_lanes;
  bool takes_packed_zeros;

  void (*prepare_format)(const Element&, Format&);
  void (*decode)(const Format&, Rows<const uint8_t>, int rows, int count, Rows<float> out);
  // Combines element j of each row with entry (skipped + j) / run of that row.
  void (*combine)(Combine, Rows<const float> entries, int32_t run, int32_t skipped, int rows,
                  int count, Rows<float> values);
  // Decodes a stream of integers of 2, 4, 6 or 8 bits, and multiplies each `run` of them by a
  // factor. The run is a power of two. It may read 16 bytes past the stream's end.
  void (*decode_under)(const Format&, const uint8_t* stream, int count, const float* factors,
                       int run, float* out);
  // These two dequantize codes of up to 4 bits in one pass, and may be null. The first takes longer
  // integers too, and a run of whole vectors. The second needs a run of 16 or a multiple of 32, and
  // values that are not subnormal.
  void (*dequantize_to_floats)(const Format&, Rows<const uint8_t>, const BlockEntries&, int rows,
                               int count, Rows<int32_t> out);
  void (*dequantize_to_bfloat16)(const Format&, Rows<const uint8_t>, const BlockEntries&, int rows,
                                 int count, Rows<int32_t> out);
  // These two make a word of each pair of floats. The first rounds them to nearest.
  void (*to_bfloat16)(Rows<const float>, int rows, int count, Rows<int32_t> out);
  void (*to_halfwords)(Digit, Rows<const float>, int rows, int count, Rows<int32_t> out);
  // Returns the least magnitude that is not 0. The values are padded with zeros to a whole vector.
  float (*least_size)(const float* values, int64_t count);
  // out[row] is 1 if the row has a bfloat16 that is tiny (panel_job.h), and otherwise 0.
  void (*find_tiny)(Rows<const int32_t>, int rows, int words, int32_t* out);

  // Widens integers of under 8 bits to bytes.
  void (*unpack)(int bits, bool is_signed, Rows<const uint8_t>, int rows, int count, Rows<uint8_t>);
  // Gathers the bytes of column j of four rows into out[j].
  void (*interleave_bytes)(Rows<const uint8_t>, int rows, int count, int32_t* out);
  // Transposes whole squares of `lanes` words a side.
  void (*transpose)(Rows<const int32_t>, int rows, int columns, Rows<int32_t> out);

  void (*multiply_floats)(const PanelProduct&);
  // Does the same for one row, and for any whole number of vectors.
  void (*multiply_row)(const PanelProduct&);
  // Does that for whole floats, whose sums are float64, and take two words each.
  void (*multiply_row_exactly)(const PanelProduct&);
  // Adds sums * 2^shift to `totals`. The count is a whole number of vectors.
  void (*add_to_wide)(const int32_t* sums, int count, int shift, int64_t* totals);
  void (*wide_to_floats)(const int64_t* totals, int count, float* out);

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

// These loops depend on the integer dot product too.
struct DotLoops {
  int integers_per_word;
  Signs signs;
  bool fills_short_runs;  // If so, fill_words is as quick for part of a vector as for a whole one.

  // Converts bytes to words, and pads the last vector with zeros.
  void (*fill_words)(IntegerForm, Rows<const uint8_t>, int rows, int count, Rows<uint8_t> out);
  // out[row][segment] is the sum of the segment's integers.
  void (*add_up)(bool is_signed, Rows<const int32_t>, int rows, int words, int segment_words,
                 Rows<int32_t> out);

  void (*multiply_integers)(const PanelProduct&);
  // Does multiply_integers and finish in one pass, which stores no sums. If it returns false, it
  // has done nothing.
  bool (*multiply_and_finish)(const PanelProduct&, const Problem&, const Results&);

  void (*gemv_integers)(const GemvJob&, IntegerForm);
  // Lays out a token of signed bytes for gemv_wholes, in at most as many words as it has bytes, up
  // to a whole step. `scales` has an entry for each lane's codes, or is null. Both may be null.
  void (*prepare_whole_token)(const WholeCodes&, const uint8_t* bytes, int32_t k,
                              const float* scales, int32_t* out);
  // The sums are floats, or integers if there are no `blocks`.
  void (*gemv_wholes)(const GemvJob&, const WholeCodes&, const BlockScales* blocks);

  DirectLoops direct;
};

// These loops use AMX. A thread multiplies only between its calls of the other two.
struct TileLoops {
  void (*configure)();
  void (*multiply)(const PanelProduct&);
  void (*release)();
};

struct Kernels : VectorLoops, DotLoops {
  const TileLoops* tiles;  // It is null without AMX.
};

FB_FOR_EACH_ISA(extern const VectorLoops kVectorLoops)

const Kernels& active_kernels();

}  // namespace fewbits::gemm::cpu
