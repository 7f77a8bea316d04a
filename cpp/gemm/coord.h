// These types hold the sizes of a matrix product and of a launch.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::gemm {

// A is (m, k), B is (k, n), and C and D are (m, n). It also serves as a tile's size, or a count of
// tiles.
struct GemmCoord {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  FB_INLINE constexpr bool operator==(GemmCoord other) const {
    return m == other.m && n == other.n && k == other.k;
  }
  FB_INLINE constexpr bool operator!=(GemmCoord other) const { return !(*this == other); }
};

// This is a grid of thread blocks, or a block's position in one.
struct Dim3 {
  uint32_t x = 1;
  uint32_t y = 1;
  uint32_t z = 1;
};

}  // namespace fewbits::gemm
