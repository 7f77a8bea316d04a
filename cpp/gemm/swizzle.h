// A swizzle decides which thread block computes which output tile. The host, the GPU and Python
// share this one definition.
//
// Tiles are visited in bands of a few columns, row by row inside a band, so that the blocks in
// flight share rows of A and columns of B in L2. With 3 x 7 tiles and bands of 4:
//
//    0  1  2  3 | 12 13 14
//    4  5  6  7 | 15 16 17
//    8  9 10 11 | 18 19 20
//
// Nothing here checks its arguments: gemm/swizzle_host.h does, for the host.
#pragma once

#include "gemm/coord.h"

namespace fewbits::gemm {

enum class SwizzleKind : int32_t { kIdentity, kHorizontal, kBatchedIdentity };

struct Swizzle {
  SwizzleKind kind = SwizzleKind::kIdentity;
  int32_t widest_band = 1;  // It is 1, 2, 4 or 8, and more than 1 only for kIdentity.

  FB_INLINE constexpr bool operator==(Swizzle other) const {
    return kind == other.kind && widest_band == other.widest_band;
  }
};

// Generated source refers to a swizzle by one of these types, which tag() names.
template <int kWidestBand>
struct IdentitySwizzle {
  static constexpr Swizzle kValue{SwizzleKind::kIdentity, kWidestBand};
};

struct HorizontalSwizzle {
  static constexpr Swizzle kValue{SwizzleKind::kHorizontal, 1};
};

struct BatchedIdentitySwizzle {
  static constexpr Swizzle kValue{SwizzleKind::kBatchedIdentity, 1};
};

// This is a tile's row and column among the tiles, and its slice of K or its index in the batch.
struct TileIndex {
  int32_t m;
  int32_t n;
  int32_t slice;
};

// Returns the number of tiles along M and N, and the number of slices.
FB_INLINE constexpr GemmCoord tiled_shape(GemmCoord problem, GemmCoord tile, int64_t slices) {
  return {ceil_div(problem.m, tile.m), ceil_div(problem.n, tile.n), slices};
}

// Returns the number of tile columns in a band. A band is not widened if that would leave much of
// it idle.
FB_INLINE constexpr uint32_t band_width(Swizzle swizzle, GemmCoord tiled) {
  if (swizzle.kind == SwizzleKind::kHorizontal) return static_cast<uint32_t>(tiled.n);
  if (swizzle.widest_band >= 8 && tiled.n >= 6) return 8;
  if (swizzle.widest_band >= 4 && tiled.n >= 3) return 4;
  return swizzle.widest_band >= 2 && tiled.n >= 2 ? 2 : 1;
}

// Returns the grid of a kernel with one block for each tile.
FB_INLINE constexpr Dim3 grid_shape(Swizzle swizzle, GemmCoord tiled) {
  const uint32_t rows = tiled.m, columns = tiled.n, slices = tiled.k;
  if (swizzle.kind == SwizzleKind::kHorizontal) return {columns, rows, slices};
  const uint32_t width = band_width(swizzle, tiled);
  return {rows * width, ceil_div(columns, width), slices};
}

// In the last band a block may get a column of tiled.n or more, and then has nothing to do.
FB_INLINE constexpr TileIndex tile_of_block(Swizzle swizzle, GemmCoord tiled, Dim3 block) {
  if (swizzle.kind == SwizzleKind::kHorizontal) {
    return {int32_t(block.y), int32_t(block.x), int32_t(block.z)};
  }
  const uint32_t width = band_width(swizzle, tiled);
  return {int32_t(block.x / width), int32_t(block.y * width + block.x % width), int32_t(block.z)};
}

FB_INLINE constexpr int64_t tile_count(GemmCoord tiled) { return tiled.m * tiled.n * tiled.k; }

// Returns tile number `index` for a persistent kernel or a 1-D grid. The order is that of
// grid_shape's blocks, x fastest, with the idle blocks left out. `index` is below
// tile_count(tiled), which is below 2^31.
FB_INLINE constexpr TileIndex tile_at(Swizzle swizzle, GemmCoord tiled, uint32_t index) {
  const uint32_t rows = tiled.m, columns = tiled.n, width = band_width(swizzle, tiled);
  const uint32_t slice = tiled.k == 1 ? 0 : index / (rows * columns);
  const uint32_t in_slice = index - slice * rows * columns;
  const uint32_t first_column = in_slice / (rows * width) * width;
  const uint32_t in_band = in_slice - first_column * rows;
  const uint32_t own_width = lesser(width, columns - first_column);
  return {int32_t(in_band / own_width), int32_t(first_column + in_band % own_width),
          int32_t(slice)};
}

}  // namespace fewbits::gemm
