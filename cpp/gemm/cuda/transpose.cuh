// Transposes 8-bit codes, since the tensor cores take them only along K. Two of a training step's
// three products need this.
//
// Layouts: the source is A, and lies along M. The copy is D, and lies along K. M and D's width are
//          multiples of 16.
// Tile:    256 x 128. A thread transposes a square of 16 x 16 bytes in registers.
// Speed:   a warp reads runs of 64 bytes and writes runs of 128, so memory is the limit.
#pragma once

#include "gemm/cuda/ptx.cuh"
#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
struct Transpose {
  static FB_INLINE void run(const Problem& problem, void*) {
    Work work;
    if (!Schedule<Config>().next(problem, work)) return;
    constexpr int kAcross = Config::kTileN / 16;
    const int32_t m = work.first_m + threadIdx.x / kAcross * 16,
                  k = work.first_n + threadIdx.x % kAcross * 16;
    if (m >= problem.m || k >= problem.n) return;
    const Matrix &a = problem.a.values, &d = problem.d.values;
    uint32_t words[16][4];
    FB_UNROLL
    for (int i = 0; i < 16; ++i) {
      const uint4 four = *reinterpret_cast<const uint4*>(
          a.data + (a.offset(work.batch, m, lesser(k + i, problem.k - 1)) >> 3));
      words[i][0] = four.x, words[i][1] = four.y, words[i][2] = four.z, words[i][3] = four.w;
    }
    FB_UNROLL
    for (int row = 0; row < 16; ++row) {
      const auto word = [&](int first) {
        const auto pairs = [&](int i) {
          return ptx::permute(words[i][row / 4], words[i + 1][row / 4],
                              row % 4 < 2 ? 0x5140 : 0x7362);
        };
        return ptx::permute(pairs(first), pairs(first + 2), row % 2 ? 0x7632 : 0x5410);
      };
      *reinterpret_cast<uint4*>(d.data + (d.offset(work.batch, m + row, k) >> 3)) = {
          word(0), word(4), word(8), word(12)};
    }
  }
};

}  // namespace fewbits::gemm
