// This file declares the arguments of the GEMV kernel's loops.
#pragma once

#include "gemm/cpu/format.h"

namespace fewbits::gemm::cpu {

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

// Says how codes become bytes for a dot product: value = (byte - offset) * step. Codes of up to 4
// bits are looked up in `table`, and longer ones are XORed with `flip`.
struct WholeCodes {
  int bits, offset;
  float step;
  bool are_small;  // No byte is above 63, so four products fit 16 bits.
  uint8_t flip, table[16];
};

}  // namespace fewbits::gemm::cpu
