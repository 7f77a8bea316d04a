#include "gemm/swizzle_host.h"

#include "runtime/errors.h"

namespace fewbits::gemm {
namespace {

constexpr int64_t kMostTiles = INT32_MAX;  // This is also CUDA's limit on a grid's x.
constexpr int64_t kMostBlocksYz = 65535;

void require_countable(GemmCoord tiled) {
  for (int64_t count : {tiled.m, tiled.n, tiled.k}) {
    require(count >= 0 && count <= kMostTiles, "tiled_shape has ", count,
            " tiles along one axis; it must be from 0 to ", kMostTiles);
  }
}

}  // namespace

std::string name_of(Swizzle swizzle) {
  if (swizzle.kind == SwizzleKind::kHorizontal) return "HorizontalSwizzle";
  if (swizzle.kind == SwizzleKind::kBatchedIdentity) return "BatchedIdentitySwizzle";
  return concat("IdentitySwizzle", swizzle.widest_band);
}

std::string tag(Swizzle swizzle) {
  if (swizzle.kind != SwizzleKind::kIdentity) return "fewbits::gemm::" + name_of(swizzle);
  return concat("fewbits::gemm::IdentitySwizzle<", swizzle.widest_band, ">");
}

GemmCoord checked_tiled_shape(GemmCoord problem, GemmCoord tile, int64_t slices) {
  require(tile.m > 0 && tile.n > 0, "get_tiled_shape: tile_size is ", tile.m, " x ", tile.n,
          "; both must be at least 1");
  require(slices > 0, "get_tiled_shape: split_k_slices is ", slices, "; it must be at least 1");
  require(problem.m <= INT64_MAX - tile.m && problem.n <= INT64_MAX - tile.n,
          "get_tiled_shape: problem_size, rounded up to whole tiles, does not fit in 64 bits");
  return tiled_shape(problem, tile, slices);
}

Dim3 checked_grid_shape(Swizzle swizzle, GemmCoord tiled) {
  require_countable(tiled);
  const Dim3 grid = grid_shape(swizzle, tiled);
  const bool is_horizontal = swizzle.kind == SwizzleKind::kHorizontal;
  const int64_t x = is_horizontal ? tiled.n : tiled.m * band_width(swizzle, tiled);
  require(x <= kMostTiles && grid.y <= kMostBlocksYz && grid.z <= kMostBlocksYz,
          "get_grid_shape: ", name_of(swizzle), " needs a grid of (", x, ", ", grid.y, ", ", grid.z,
          ") blocks, and CUDA allows (", kMostTiles, ", ", kMostBlocksYz, ", ", kMostBlocksYz, ")");
  return grid;
}

int32_t checked_tile_count(GemmCoord tiled) {
  require_countable(tiled);
  require(tiled.m * tiled.n <= kMostTiles && tile_count(tiled) <= kMostTiles, tiled.m, " x ",
          tiled.n, " x ", tiled.k, " tiles are more than the ", kMostTiles,
          " that one launch can have");
  return static_cast<int32_t>(tile_count(tiled));
}

}  // namespace fewbits::gemm
