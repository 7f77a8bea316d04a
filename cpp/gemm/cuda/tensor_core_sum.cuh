// The GEMM that sums as another chip's tensor cores do. Its arithmetic is in
// gemm/tensor_core_sum.h.
//
// Layouts: any strides. Either operand may be a convolution's patches.
// Tile:    up to 64 x 64, with whole instructions along K. A block of 16 x 16 threads decodes the
//          values and the units of each operand into two planes of shared memory, and each thread
//          keeps a square of sums in registers.
// Speed:   a product takes five float64 operations, one of which truncates.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "gemm/tensor_core_sum.h"

namespace fewbits::gemm {

template <class Config>
class TensorCoreSums {
 public:
  static FB_INLINE void run(const Problem& problem, void*) {
    extern __shared__ __align__(16) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    Work work;
    for (Schedule<Config> schedule(problem); schedule.next(problem, work);) {
      Sums sums{};
      float totals[kRows * kColumns] = {};
      for (int32_t k = 0; k < problem.k; k += kTileK) {
        __syncthreads();
        decode<Config::kTileM, Config::kAlongKA, Gathered::kA>(
            problem, problem.a, work.batch, work.first_m, work.end_m, k, shared.a);
        decode<Config::kTileN, Config::kAlongKB, Gathered::kB>(
            problem, problem.b, work.batch, work.first_n, problem.n, k, shared.b);
        __syncthreads();
        FB_NO_UNROLL
        for (int first = 0; first < lesser(kTileK, problem.k - k); first += kProducts) {
          sums.add_instruction(core(), kProducts, terms_in(shared.a, first, row_of(0)),
                               terms_in(shared.b, first, column_of(0)));
          if (promotes_at(problem, core(), k + first + kProducts)) {
            promote(problem, work, k + first, sums, totals);
          }
        }
      }
      if (core().scales != Scales::kPromoted) {
        Sums::for_each([&](int i, int j) { totals[i * kColumns + j] = sums.at[i][j]; });
      }
      write(problem, work, totals);
    }
  }

 private:
  using Shared = typename Config::SharedMemory;
  static constexpr int kSide = 16, kThreads = kSide * kSide, kTileK = Config::kTileK;
  static constexpr int kRows = Config::kTileM / kSide, kColumns = Config::kTileN / kSide;
  static constexpr int kProducts = formats_of<Config>().accumulator.chunk;
  static_assert(kTileK % kProducts == 0, "a tile holds whole instructions");
  using Sums = RunningSums<double, kRows, kColumns>;

  static FB_INLINE const TensorCoreSum& core() { return kFormats<Config>.accumulator.tensor_core; }

  // A thread's rows and columns lie kSide apart, so that a warp reads different banks.
  static FB_INLINE int row_of(int i) { return threadIdx.x / kSide + i * kSide; }
  static FB_INLINE int column_of(int j) { return threadIdx.x % kSide + j * kSide; }

  template <class Tile>
  static FB_INLINE auto terms_in(const Tile& tile, int first_k, int first_row) {
    return [&tile, first_k, first_row](int i, int k) {
      return Term<double>{tile[0][first_k + k][first_row + i * kSide],
                          tile[1][first_k + k][first_row + i * kSide]};
    };
  }

  // Zeros follow the end of K. Rows past the end repeat the last one, and are never written.
  template <int kTileRows, bool kAlongK, Gathered kSideOf, class Tile>
  static FB_INLINE void decode(const Problem& problem, const Factor& operand,
                               const BatchIndex& batch, int32_t first_row, int32_t end_row,
                               int32_t first_k, Tile& tile) {
    const int min_exponent =
        kSideOf == Gathered::kB ? core().min_exponent_b : core().min_exponent_a;
#pragma unroll 4
    for (int first = 0; first < kTileRows * kTileK; first += kThreads) {
      const int index = first + threadIdx.x;
      const int tile_row = kAlongK ? index / kTileK : index % kTileRows;
      const int k = kAlongK ? index % kTileK : index / kTileRows;
      Term<double> term{0, 0};
      if (first_k + k < problem.k) {
        term = term_of<kGathered<Config> == kSideOf>(problem, core(), operand, min_exponent, batch,
                                                     lesser(first_row + tile_row, end_row - 1),
                                                     first_k + k);
      }
      tile[0][k][tile_row] = term.value, tile[1][k][tile_row] = term.unit;
    }
  }

  static FB_INLINE void promote(const Problem& problem, const Work& work, int32_t k, Sums& sums,
                                float (&totals)[kRows * kColumns]) {
    Sums::for_each([&](int i, int j) {
      const float factor =
          problem.a.scale(work.batch, lesser(work.first_m + row_of(i), work.end_m - 1), k) *
          problem.b.scale(work.batch, lesser(work.first_n + column_of(j), problem.n - 1), k);
      totals[i * kColumns + j] = fmaf(float(sums.at[i][j]), factor, totals[i * kColumns + j]);
      sums.at[i][j] = 0;
    });
  }

  static FB_INLINE void write(const Problem& problem, const Work& work,
                              const float (&totals)[kRows * kColumns]) {
    // A copy on the stack lets the loop stay rolled, since the general epilogue is long.
    float kept[kRows * kColumns];
    FB_UNROLL
    for (int index = 0; index < kRows * kColumns; ++index) kept[index] = totals[index];
    FB_NO_UNROLL
    for (int index = 0; index < kRows * kColumns; ++index) {
      const int32_t m = work.first_m + row_of(index / kColumns);
      const int32_t n = work.first_n + column_of(index % kColumns);
      if (m >= work.end_m || n >= problem.n) continue;
      write_scaled<float, NeedsOf<Config>>(problem, work.batch, m, n, {kept[index], 0},
                                           scale_after(core(), problem.a, work.batch, m),
                                           scale_after(core(), problem.b, work.batch, n));
    }
  }
};

}  // namespace fewbits::gemm
