// The tensor-core GEMM for sm_80 and later chips that have no wgmma: int8, fp8, bfloat16, float16.
//
// All threads copy the next stages in with cp.async; each warp then reads its share of a stage with
// ldmatrix and multiplies it with mma.sync, 16 rows by 8 columns by 32 bytes of K at a time. Both
// operands are K-major. Stages, scales, zero points and the epilogue are as in the Hopper kernel.
#pragma once

#include "gemm/cuda/store.cuh"

namespace fewbits::gemm {

// Before sm_89 the tensor cores have no fp8, and float16 holds every fp8 value. This gives two of
// the four codes in a word, the even or the odd ones.
template <bool kE4m3>
FB_INLINE uint32_t widen_fp8(uint32_t codes, int odd) {
  const uint32_t high = (odd ? codes : codes << 8) & 0xff00ff00;
  if constexpr (!kE4m3) return high;
  const uint32_t size = high >> 1 & 0x3f803f80;
  const uint32_t nan = (size + 0x00800080) & 0x40004000;
  uint32_t pair;
  // 256 makes up the difference of the biases.
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(size | nan | (high & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

template <class Config>
class WarpMma {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    extern __shared__ __align__(128) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = ptx::warp_index();
    const int first_row = warp / Config::kWarpsN * kRows;
    const int first_column = warp % Config::kWarpsN * kColumns;
    Work work;
    // The grid has a block for every tile.
    if (!Schedule<Config>().next(problem, work)) return;

    for (int stage = 0; stage < kStages - 1; ++stage) {
      load(problem, work, work.first_step + stage, shared, stage);
    }
    ScaleCarrier<Config, kThreads> scales;
    scales.fetch(problem, work, work.first_step, threadIdx.x);
    shared.terms.template load<kThreads>(problem, work, threadIdx.x);
    LineSums<Config, kThreads> line_sums;
    Total totals[kParts][kColumns / 2] = {};
#pragma unroll 1
    for (int32_t step = work.first_step, stage = 0; step < work.end_step; ++step) {
      scales.store(shared.scales[stage], step, threadIdx.x);
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step + 1 < work.end_step) scales.fetch(problem, work, step + 1, threadIdx.x);
      load(problem, work, step + kStages - 1, shared, stage == 0 ? kStages - 1 : stage - 1);
      line_sums.add(shared.stages[stage].a, shared.stages[stage].b, threadIdx.x);
      if constexpr (Config::kPromoted) {
        Sum sums[kParts][kColumns / 2] = {};
        multiply(shared.stages[stage], first_row, first_column, sums);
        FB_UNROLL
        for (int part = 0; part < kParts; ++part) {
          shared.scales[stage]
              .template read<kColumns>(first_row + part * 16, first_column)
              .promote(sums[part], totals[part]);
        }
      } else {
        multiply(shared.stages[stage], first_row, first_column, totals);
      }
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    line_sums.store(shared.terms, threadIdx.x);
    __syncthreads();

    // The stages are free now, and serve as the slots.
    Store<Config> store(memory + warp * kSlotBytes, workspace, nullptr);
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      shared.terms.centre(problem, work, first_row + part * 16, first_column, totals[part]);
      store.fragment(problem, work, shared.terms, first_row + part * 16, first_column,
                     totals[part]);
    }
  }

 private:
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  static constexpr int kStages = Config::kStages, kThreads = 32 * Config::kWarpsM * Config::kWarpsN;
  static constexpr int kRows = Config::kTileM / Config::kWarpsM, kParts = kRows / 16;
  static constexpr int kColumns = Config::kTileN / Config::kWarpsN;
  static constexpr int kLineBytes = Config::kTileK * Config::kElementBytes;

  struct Tiles {
    uint8_t a[Config::kTileM * kLineBytes], b[Config::kTileN * kLineBytes];
  };

  struct Shared {
    union {
      Tiles stages[kStages];
      uint8_t slots[kThreads / 32 * kSlotBytes];
    };
    Terms<Config> terms;
    StageScales<Config> scales[kStages];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the plan miscounted shared memory");

  template <int kLines>
  static FB_INLINE void copy_tile(const Problem& problem, const Matrix& values, const Work& work,
                                  int32_t first_line, int32_t end_line, int32_t step,
                                  uint8_t* tile) {
    constexpr int kPieces = kLineBytes / 16;
    const int byte = threadIdx.x % kPieces * 16;
    const int32_t k = step * Config::kTileK + byte / Config::kElementBytes;
    const int valid = lesser(greater(problem.k - k, 0), 16 / Config::kElementBytes);
    const uint8_t* first = values.data + (values.offset(work.batch, 0, 0) >> 3) +
                           (valid ? k : 0) * int64_t{Config::kElementBytes};
    share_out<kLines, kThreads / kPieces>(threadIdx.x / kPieces, [&](int, int line) {
      ptx::copy_16_bytes(ptx::shared_address(tile) + swizzled<kLineBytes>(line, byte),
                         first + lesser(first_line + line, end_line - 1) * (values.row.stride >> 3),
                         valid * Config::kElementBytes);
    });
  }

  // Past the last step it commits an empty group, which keeps the count of pending groups even.
  static FB_INLINE void load(const Problem& problem, const Work& work, int32_t step, Shared& shared,
                             int stage) {
    if (step < work.end_step) {
      copy_tile<Config::kTileM>(problem, problem.a.values, work, work.first_m, work.end_m, step,
                                shared.stages[stage].a);
      copy_tile<Config::kTileN>(problem, problem.b.values, work, work.first_n, problem.n, step,
                                shared.stages[stage].b);
    }
    ptx::commit_copies();
  }

  static FB_INLINE void multiply(const Tiles& tiles, int first_row, int first_column,
                                 Sum (&sums)[kParts][kColumns / 2]) {
    const int lane = ptx::lane_index();
    FB_UNROLL
    for (int byte = 0; byte < kLineBytes; byte += 32) {
      uint32_t a[kParts][4];
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const uint32_t at =
            swizzled<kLineBytes>(first_row + part * 16 + lane % 16, byte + lane / 16 * 16);
        ptx::load_matrices(a[part], ptx::shared_address(tiles.a) + at);
      }
      FB_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t b[4];
        const uint32_t at = swizzled<kLineBytes>(first_column + column + lane / 16 * 8 + lane % 8,
                                                 byte + lane / 8 % 2 * 16);
        ptx::load_matrices(b, ptx::shared_address(tiles.b) + at);
        FB_UNROLL
        for (int index = 0; index < 2 * kParts; ++index) {
          const int part = index / 2, half = index % 2;
          issue(&sums[part][column / 2 + 4 * half], a[part], &b[2 * half]);
        }
      }
    }
  }

  static FB_INLINE void issue(Sum* sums, const uint32_t* a, const uint32_t* b) {
    if constexpr (Config::kWidenedFp8) {
      // A sum takes its terms in any order, so long as both operands agree on it.
      FB_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        uint32_t wide_a[4], wide_b[2];
        for (int i = 0; i < 4; ++i) wide_a[i] = widen_fp8<Config::kE4m3A>(a[i], odd);
        for (int i = 0; i < 2; ++i) wide_b[i] = widen_fp8<Config::kE4m3B>(b[i], odd);
        Config::mma(sums, wide_a, wide_b);
      }
    } else {
      Config::mma(sums, a, b);
    }
  }
};

}  // namespace fewbits::gemm
