// Copies 8-bit codes that lie along M, as operand A, into a D that lies along K: the tensor cores
// take no other order. Two of a training step's three products need it.
//
// A thread turns a square of 16 by 16 bytes in registers. A warp reads runs of 64 bytes and writes
// runs of 128, so memory bounds the speed. M and D's width are multiples of 16.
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
    for (int line = 0; line < 16; ++line) {
      const auto word = [&](int first) {
        const auto pairs = [&](int i) {
          return ptx::permute(words[i][line / 4], words[i + 1][line / 4],
                              line % 4 < 2 ? 0x5140 : 0x7362);
        };
        return ptx::permute(pairs(first), pairs(first + 2), line % 2 ? 0x7632 : 0x5410);
      };
      *reinterpret_cast<uint4*>(d.data + (d.offset(work.batch, m + line, k) >> 3)) = {
          word(0), word(4), word(8), word(12)};
    }
  }
};

}  // namespace fewbits::gemm
