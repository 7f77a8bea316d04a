// These are the arguments that the quantization kernels are launched with.
#pragma once

#include "quant/operands.h"

namespace fewbits::quant::cuda {

inline constexpr int kThreads = 256;

// Divides by a number that is known at launch. Below 2^31 that takes a multiply and a shift.
struct Divisor {
  uint64_t value;
  uint32_t multiplier;
  uint32_t shift;

#ifdef __CUDACC__
  FB_INLINE uint32_t quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  FB_INLINE uint64_t quotient(uint64_t n) const { return n / value; }

  // Returns the remainder, and leaves the quotient in n.
  template <class Index>
  FB_INLINE Index take_remainder(Index& n) const {
    const Index whole = n;
    n = quotient(n);
    return whole - n * static_cast<Index>(value);
  }
#endif
};

// This says how an element finds its block.
enum class Lookup : int32_t {
  kOneBlock,
  kByRun,     // the blocks are equal runs, of whole groups
  kByGroup,   // the elements of a group share a block
  kByColumn,  // the elements of a group are in consecutive blocks
  kByElement,
};

// This names a codec that fast_path.cuh has quicker code for.
enum class Encoder : int32_t {
  kGeneral,
  kE4m3,
  kE5m2,
  kE2m1,
  kInteger,
  kIntegerInRange,  // under scales that are so fine that they clip nothing
  kStochasticE2m1,
};

// The measuring kernel cuts each block into pieces of some planes, rows and columns.
struct Pieces {
  int64_t extent[3];
  Divisor per_block[3];
  int64_t count;
  int32_t team;  // the threads that share a piece: a power of two, up to a warp
};

struct Arguments {
  static constexpr const char* kName = "Arguments";

  Operands operands;
  int64_t elements;
  int64_t blocks;
  Divisor sizes[3], block[3], grid[3];
  Divisor groups_per_row;
  Pieces pieces;
  // These keys for atomicMax start at zero. There are two for each block, and two for the whole
  // tensor.
  uint32_t* block_keys;
  uint32_t* tensor_keys;
};

}  // namespace fewbits::quant::cuda
