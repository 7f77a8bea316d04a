// The general GEMM kernel: any formats, scales, layouts and strides, on any chip.
//
// A block of 16 x 16 threads decodes a tile of each operand into shared memory, and each thread
// keeps a square of sums in registers. It uses no tensor cores, so scalar arithmetic bounds its
// speed, and at small M the decoding does.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "gemm/epilogue.h"

namespace fewbits::gemm {

template <class Config>
class General {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    extern __shared__ __align__(16) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    Work work;
    for (Schedule<Config> schedule; schedule.next(problem, work);) {
      Complex<Sum> sums[kRows * kColumns] = {};
      for (int32_t step = work.first_step; step < work.end_step; ++step) {
        __syncthreads();
        decode<Config::kAlongKA, kGathered<Config> == Gathered::kA>(
            problem, problem.a, work, work.first_m, work.end_m, step, shared.a);
        decode<Config::kAlongKB, kGathered<Config> == Gathered::kB>(
            problem, problem.b, work, work.first_n, problem.n, step, shared.b);
        __syncthreads();
        multiply(shared, sums);
      }
      write(problem, workspace, work, sums);
    }
  }

 private:
  using Term = typename Config::Term;
  using Sum = typename Config::Sum;
  static constexpr int kSide = 16, kThreads = kSide * kSide, kTileK = Config::kTileK;
  static constexpr int kRows = Config::kTileM / kSide, kColumns = Config::kTileN / kSide;
  static constexpr int kPlanes = Config::kComplex ? 2 : 1;

  // Padded, so that threads which walk along K spread over the banks.
  template <int kLines>
  struct Tile {
    alignas(16) Term at[kPlanes][kTileK][kLines + 4];
  };

  struct Shared {
    Tile<Config::kTileM> a;
    Tile<Config::kTileN> b;
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes, "the plan miscounted shared memory");

  // Neighbouring threads take neighbours in memory: kAlongK says along which axis those are.
  template <bool kAlongK, bool kIsGathered, int kLines>
  static FB_INLINE void decode(const Problem& problem, const Operand& operand, const Work& work,
                               int32_t first_line, int32_t end_line, int32_t step,
                               Tile<kLines>& tile) {
#pragma unroll 4
    for (int first = 0; first < kLines * kTileK; first += kThreads) {
      const int index = first + threadIdx.x;
      const int line = kAlongK ? index / kTileK : index % kLines;
      const int depth = kAlongK ? index % kTileK : index / kLines;
      const int32_t i = first_line + line, k = step * kTileK + depth;
      // Clamped and not skipped, so that the loads of several turns are in flight together.
      const int32_t row = lesser(i, end_line - 1), column = lesser(k, problem.k - 1);
      Complex<Term> term{};
      if constexpr (kIsGathered) {
        term.real = problem.gathered_term<Term>(operand, work.batch, row, column);
      } else {
        term = load_term<Term>(operand, work.batch, row, column);
      }
      tile.at[0][depth][line] = k < problem.k ? term.real : 0;
      if constexpr (Config::kComplex) tile.at[1][depth][line] = k < problem.k ? term.imaginary : 0;
    }
  }

  static FB_INLINE void add_product(Sum& sum, Term a, Term b) { sum = plus_product(a, b, sum); }

  static FB_INLINE void multiply(const Shared& shared, Complex<Sum> (&sums)[kRows * kColumns]) {
    const int first_row = threadIdx.x / kSide * kRows,
              first_column = threadIdx.x % kSide * kColumns;
#pragma unroll 4
    for (int depth = 0; depth < kTileK; ++depth) {
      FB_UNROLL
      for (int index = 0; index < kRows * kColumns; ++index) {
        const int row = first_row + index / kColumns, column = first_column + index % kColumns;
        const auto a = [&](int plane) { return shared.a.at[plane][depth][row]; };
        const auto b = [&](int plane) { return shared.b.at[plane][depth][column]; };
        add_product(sums[index].real, a(0), b(0));
        if constexpr (Config::kComplex) {
          add_product(sums[index].real, -a(1), b(1));
          add_product(sums[index].imaginary, a(0), b(1));
          add_product(sums[index].imaginary, a(1), b(0));
        }
      }
    }
  }

  static FB_INLINE void write(const Problem& problem, void* workspace, const Work& work,
                              const Complex<Sum> (&sums)[kRows * kColumns]) {
    // A copy on the stack lets the loop stay rolled: the general epilogue is long.
    Sum kept[kRows * kColumns][kPlanes];
    FB_UNROLL
    for (int index = 0; index < kRows * kColumns; ++index) {
      kept[index][0] = sums[index].real;
      if constexpr (Config::kComplex) kept[index][1] = sums[index].imaginary;
    }
#pragma unroll 1
    for (int index = 0; index < kRows * kColumns; ++index) {
      const int32_t m = work.first_m + threadIdx.x / kSide * kRows + index / kColumns;
      const int32_t n = work.first_n + threadIdx.x % kSide * kColumns + index % kColumns;
      if (m >= work.end_m || n >= problem.n) continue;
      if constexpr (Config::kWorkspaceSlices > 1) {
        const int64_t at = workspace_index(problem, work.slice, work.part, m, n) * kPlanes;
        for (int plane = 0; plane < kPlanes; ++plane) {
          static_cast<Sum*>(workspace)[at + plane] = kept[index][plane];
        }
      } else {
        const Complex<Sum> sum{kept[index][0], Config::kComplex ? kept[index][kPlanes - 1] : 0};
        write_result<Sum, NeedsOf<Config>>(problem, work.batch, m, n, sum,
                                           problem.sum == gemm::Sum::kInteger);
      }
    }
  }
};

}  // namespace fewbits::gemm
