// The general GEMM, for any formats and scales on any chip.
//
// Layouts: any strides. Either operand may be a convolution's patches.
// Tile:    up to 128 x 128, with 8 to 64 elements of K. A block of 16 x 16 threads decodes a tile
//          of each operand into shared memory, and each thread keeps a square of sums in registers.
// Speed:   it uses no tensor cores, so scalar arithmetic is the limit. At small M, decoding is.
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
    for (Schedule<Config> schedule(problem); schedule.next(problem, work);) {
      Complex<Sum> sums[kRows * kColumns] = {};
      for (int32_t step = work.first_step; step < work.end_step; ++step) {
        __syncthreads();
        decode<Config::kTileM, Config::kAlongKA, kGathered<Config> == Gathered::kA>(
            problem, problem.a, work, work.first_m, work.end_m, step, shared.a);
        decode<Config::kTileN, Config::kAlongKB, kGathered<Config> == Gathered::kB>(
            problem, problem.b, work, work.first_n, problem.n, step, shared.b);
        __syncthreads();
        multiply(shared, sums);
      }
      write(problem, workspace, work, sums);
    }
  }

 private:
  using Shared = typename Config::SharedMemory;
  using Value = typename Config::Value;
  using Sum = typename Config::Sum;
  static constexpr int kSide = 16, kThreads = kSide * kSide, kTileK = Config::kTileK;
  static constexpr int kRows = Config::kTileM / kSide, kColumns = Config::kTileN / kSide;
  static constexpr int kPlanes = Config::kComplex ? 2 : 1;

  // Neighbouring threads take neighbours in memory, and kAlongK says whether those lie along K.
  template <int kTileRows, bool kAlongK, bool kIsGathered, class Tile>
  static FB_INLINE void decode(const Problem& problem, const Factor& operand, const Work& work,
                               int32_t first_row, int32_t end_row, int32_t step, Tile& tile) {
#pragma unroll 4
    for (int first = 0; first < kTileRows * kTileK; first += kThreads) {
      const int index = first + threadIdx.x;
      const int tile_row = kAlongK ? index / kTileK : index % kTileRows;
      const int depth = kAlongK ? index % kTileK : index / kTileRows;
      const int32_t i = first_row + tile_row, k = step * kTileK + depth;
      // Indices are clamped and not skipped, so that several passes' loads are in flight together.
      const int32_t row = lesser(i, end_row - 1), column = lesser(k, problem.k - 1);
      Complex<Value> value{};
      if constexpr (kIsGathered) {
        value.real = problem.gathered_term<Value>(operand, work.batch, row, column);
      } else {
        value = load_term<Value>(operand, work.batch, row, column);
      }
      const bool is_term =
          Config::kGroupedAlongK ? work.depth.first <= k && k < work.depth.end : k < problem.k;
      tile[0][depth][tile_row] = is_term ? value.real : 0;
      if constexpr (Config::kComplex) tile[1][depth][tile_row] = is_term ? value.imaginary : 0;
    }
  }

  static FB_INLINE void add_product(Sum& sum, Value a, Value b) { sum = plus_product(a, b, sum); }

  static FB_INLINE void multiply(const Shared& shared, Complex<Sum> (&sums)[kRows * kColumns]) {
    const int first_row = threadIdx.x / kSide * kRows,
              first_column = threadIdx.x % kSide * kColumns;
#pragma unroll 4
    for (int depth = 0; depth < kTileK; ++depth) {
      FB_UNROLL
      for (int index = 0; index < kRows * kColumns; ++index) {
        const int row = first_row + index / kColumns, column = first_column + index % kColumns;
        const auto a = [&](int plane) { return shared.a[plane][depth][row]; };
        const auto b = [&](int plane) { return shared.b[plane][depth][column]; };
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
    // A copy on the stack lets the loop stay rolled, since the general epilogue is long.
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
      if constexpr (Config::kSlicing == Slicing::kInWorkspace) {
        const int64_t at = workspace_index<Config>(problem, work, work.slice, m, n) * kPlanes;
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
