// The coordinates that the tensor-core kernels share: of a lane's sums, and of a swizzled tile.
//
// A warp's sums are fragments of 16 rows by some columns. Lane l holds, in sums 4j to 4j + 3,
//
//   (l / 4, c)  (l / 4, c + 1)  (l / 4 + 8, c)  (l / 4 + 8, c + 1)     with c = 8j + 2 (l % 4).
//
// A fragment's rows lie along M and its columns along N, or with Config::kSwapped the other way
// round. B is stored as (N, K), so in memory and in a stage each column of B is a row.
#pragma once

#include "gemm/cuda/ptx.cuh"
#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

// A position within a tile of D.
struct TileCoord {
  int m, n;
};

// Returns where this lane's sum `index` lies, in a fragment that starts at that row and column.
template <class Config>
FB_INLINE TileCoord coord_of(int first_row, int first_column, int index) {
  const int row = first_row + ptx::lane_index() / 4 + index / 2 % 2 * 8;
  const int column = first_column + ptx::lane_index() % 4 * 2 + index / 4 * 8 + index % 2;
  return Config::kSwapped ? TileCoord{column, row} : TileCoord{row, column};
}

// Rows and columns past the end read the last one's operands. Their results are never stored.
FB_INLINE int32_t row_of_a(const Work& work, int m) {
  return lesser(work.first_m + m, work.end_m - 1);
}

FB_INLINE int32_t column_of_b(const Problem& problem, const Work& work, int n) {
  return lesser(work.first_n + n, problem.n - 1);
}

// Calls body(pass, index) for this thread's share of [0, kCount).
template <int kCount, int kThreads, class Body>
FB_INLINE void share_out(int thread, Body body) {
  FB_UNROLL
  for (int pass = 0; pass < ceil_div(kCount, kThreads); ++pass) {
    const int index = pass * kThreads + thread;
    if (kCount % kThreads == 0 || index < kCount) body(pass, index);
  }
}

// Returns a byte's offset in a tile that is swizzled as TMA does it, so that a column of 16-byte
// vectors spreads over all banks. With rows of 128 bytes, bits 4-6 are XORed with bits 7-9.
template <int kRowBytes>
FB_INLINE uint32_t swizzled(uint32_t row, uint32_t byte) {
  return row * kRowBytes + (byte ^ (row * kRowBytes / 128 % (kRowBytes / 16) * 16));
}

}  // namespace fewbits::gemm
