// The general GEMM, for any formats and scales on any chip.
//
// Layouts: any strides. Either operand may be a convolution's patches.
// Tile:    up to 128 x 128, with 8 to 64 elements of K. A block of 256 threads decodes a tile of
//          each operand into a stage in shared memory, or has cp.async copy plain values there.
//          A math then adds their products to sums in registers.
// Speed:   scalar arithmetic is the limit, or the float64 tensor cores are. At small M, decoding
// is.
#pragma once

#include "gemm/cuda/fragment.cuh"
#include "gemm/epilogue.h"

namespace fewbits::gemm {

inline constexpr int kGeneralThreads = 256;

// Each of 16 x 16 threads keeps a square of sums. A math has these members.
template <class Config>
class ScalarMath {
  static constexpr int kSide = 16;
  static constexpr int kRows = Config::kTileM / kSide, kColumns = Config::kTileN / kSide;
  using Sum = typename Config::Sum;

 public:
  static constexpr int kCount = kRows * kColumns;  // Each thread has this many sums.
  // If this is true, a tile has a row for each row of an operand that lies along K.
  static constexpr bool kFollowsOperands = false;

  static FB_INLINE TileCoord coord(int index) {
    const int thread = threadIdx.x;
    return {thread / kSide * kRows + index / kColumns,
            thread % kSide * kColumns + index % kColumns};
  }

  static FB_INLINE void multiply(const typename Config::Stage& stage,
                                 Complex<Sum> (&sums)[kCount]) {
#pragma unroll 4
    for (int depth = 0; depth < Config::kTileK; ++depth) {
      FB_UNROLL
      for (int index = 0; index < kCount; ++index) {
        const TileCoord at = coord(index);
        const auto a = [&](int plane) { return stage.a[plane][depth][at.m]; };
        const auto b = [&](int plane) { return stage.b[plane][depth][at.n]; };
        Complex<Sum>& sum = sums[index];
        sum.real = plus_product(a(0), b(0), sum.real);
        if constexpr (Config::kComplex) {
          sum.real = plus_product(-a(1), b(1), sum.real);
          sum.imaginary = plus_product(a(1), b(0), plus_product(a(0), b(1), sum.imaginary));
        }
      }
    }
  }
};

// Each of eight warps multiplies a rectangle of the tile on the float64 tensor cores.
template <class Config>
class DoubleMath {
  static constexpr int kWarpsAlongN = Config::kTileM > Config::kTileN ? 2 : 4;
  static constexpr int kRowBlocks = Config::kTileM * kWarpsAlongN / 8 / 16;
  static constexpr int kColumnBlocks = Config::kTileN / kWarpsAlongN / 8;

 public:
  static constexpr int kCount = 4 * kRowBlocks * kColumnBlocks;
  static constexpr bool kFollowsOperands = true;

  static FB_INLINE TileCoord coord(int index) {
    const int lane = threadIdx.x % 32, block = index / 4;
    return {first_row() + block / kColumnBlocks * 16 + index / 2 % 2 * 8 + lane / 4,
            first_column() + block % kColumnBlocks * 8 + lane % 4 * 2 + index % 2};
  }

  static FB_INLINE void multiply(const typename Config::Stage& stage,
                                 Complex<double> (&sums)[kCount]) {
    FB_UNROLL
    for (int k = 0; k < Config::kTileK; k += 8) {
      double b[kColumnBlocks][2];
      FB_UNROLL
      for (int i = 0; i < 2 * kColumnBlocks; ++i) {
        b[i / 2][i % 2] = at<Config::kAlongKB>(stage.b, first_column() + i / 2 * 8, k + i % 2 * 4);
      }
      FB_UNROLL
      for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
        const int row = first_row() + 16 * row_block;
        double a[4];
        FB_UNROLL
        for (int i = 0; i < 4; ++i)
          a[i] = at<Config::kAlongKA>(stage.a, row + i % 2 * 8, k + i / 2 * 4);
        FB_UNROLL
        for (int column_block = 0; column_block < kColumnBlocks; ++column_block) {
          Complex<double>* own = sums + 4 * (row_block * kColumnBlocks + column_block);
          double four[4] = {own[0].real, own[1].real, own[2].real, own[3].real};
          ptx::multiply_doubles(four, a, b[column_block]);
          FB_UNROLL
          for (int i = 0; i < 4; ++i) own[i].real = four[i];
        }
      }
    }
  }

 private:
  static FB_INLINE int first_row() { return threadIdx.x / 32 / kWarpsAlongN * kRowBlocks * 16; }
  static FB_INLINE int first_column() {
    return threadIdx.x / 32 % kWarpsAlongN * kColumnBlocks * 8;
  }

  // Returns this lane's element of the 8 rows by 4 of K that start there.
  template <bool kAlongK, class Tile>
  static FB_INLINE double at(const Tile& tile, int row, int k) {
    row += threadIdx.x % 32 / 4, k += threadIdx.x % 4;
    return kAlongK ? tile[0][row][k] : tile[0][k][row];
  }
};

template <class Config, class Math>
class General {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    extern __shared__ __align__(16) uint8_t memory[];
    auto& stages = reinterpret_cast<typename Config::SharedMemory*>(memory)->stages;
    Work work;
    for (Schedule<Config> schedule(problem); schedule.next(problem, work);) {
      Complex<Sum> sums[kCount] = {};
      // The first turns only load. Each later one also multiplies the oldest stage.
      int filled = 0, oldest = 0;
      __syncthreads();
#pragma unroll 1
      for (int32_t step = work.first_step - (kStages - 1); step < work.end_step; ++step) {
        if constexpr (kStages > 1) wait_for_stage<kStages - 2>();
        load(problem, work, step + kStages - 1, stages[filled]);
        filled = filled + 1 == kStages ? 0 : filled + 1;
        if (step < work.first_step) continue;
        if constexpr (kStages == 1) wait_for_stage<0>();
        Math::multiply(stages[oldest], sums);
        oldest = oldest + 1 == kStages ? 0 : oldest + 1;
        if constexpr (kStages == 1) __syncthreads();
      }
      write(problem, workspace, work, sums);
    }
  }

 private:
  using Value = typename Config::Value;
  using Sum = typename Config::Sum;
  static constexpr int kStages = Config::kStages, kTileK = Config::kTileK, kCount = Math::kCount;
  static constexpr int kPlanes = Config::kComplex ? 2 : 1;

  template <int kPending>
  static FB_INLINE void wait_for_stage() {
    ptx::wait_for_copies<kPending>();
    __syncthreads();
  }

  static FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                             typename Config::Stage& stage) {
    if (step < work.end_step) {
      load_tile<true>(problem, problem.a, work, work.first_m, work.end_m, step, stage.a);
      load_tile<false>(problem, problem.b, work, work.first_n, problem.n, step, stage.b);
    }
    ptx::commit_copies();
  }

  // Neighbouring threads take neighbours in memory.
  template <bool kIsA, class Tile>
  static FB_INLINE void load_tile(const Problem& problem, const Factor& operand, const Work& work,
                                  int32_t first_row, int32_t end_row, int32_t step, Tile& tile) {
    constexpr int kRows = kIsA ? Config::kTileM : Config::kTileN;
    constexpr bool kAlongK = kIsA ? Config::kAlongKA : Config::kAlongKB;
    constexpr bool kCopies = kIsA ? Config::kCopiesA : Config::kCopiesB;
    // Where whole passes fit a side of the tile, a thread keeps its place along that side.
    constexpr int kSide = kAlongK ? kTileK : kRows;
    constexpr bool kIsEven = kGeneralThreads % kSide == 0;
#pragma unroll(kCopies ? 8 : 4)
    for (int first = 0; first < kRows * kTileK; first += kGeneralThreads) {
      const uint32_t index = threadIdx.x + (kIsEven ? 0 : first);
      const int along = index % kSide, across = index / kSide + (kIsEven ? first / kSide : 0);
      const int tile_row = kAlongK ? across : along, depth = kAlongK ? along : across;
      const int32_t i = first_row + tile_row, k = step * kTileK + depth;
      const bool is_term =
          Config::kGroupedAlongK ? work.depth.first <= k && k < work.depth.end : k < problem.k;
      const auto place = [&](int plane) -> Value& {
        return kAlongK && Math::kFollowsOperands ? tile[plane][tile_row][depth]
                                                 : tile[plane][depth][tile_row];
      };
      if constexpr (kCopies) {
        const Matrix& values = operand.values;
        const uint8_t* from = values.data + (values.offset(work.batch, 0, 0) >> 3) +
                              i * (values.row.stride >> 3) + k * (values.column.stride >> 3);
        ptx::copy_element(place(0), from, is_term && i < end_row);
      } else {
        // Indices are clamped and not skipped, so that several passes' loads are in flight at once.
        const int32_t row = lesser(i, end_row - 1), column = lesser(k, problem.k - 1);
        Complex<Value> value{};
        if constexpr (kGathered<Config> == (kIsA ? Gathered::kA : Gathered::kB)) {
          value.real = problem.gathered_term<Value>(operand, work.batch, row, column);
        } else {
          value = load_term<Value>(operand, work.batch, row, column);
        }
        place(0) = is_term ? value.real : 0;
        if constexpr (Config::kComplex) place(1) = is_term ? value.imaginary : 0;
      }
    }
  }

  static FB_INLINE void write(const Problem& problem, void* workspace, const Work& work,
                              const Complex<Sum> (&sums)[kCount]) {
    // A copy on the stack lets the loop stay rolled, since the general epilogue is long.
    Sum kept[kCount][kPlanes];
    FB_UNROLL
    for (int index = 0; index < kCount; ++index) {
      kept[index][0] = sums[index].real;
      if constexpr (Config::kComplex) kept[index][1] = sums[index].imaginary;
    }
#pragma unroll 1
    for (int index = 0; index < kCount; ++index) {
      const int32_t m = work.first_m + Math::coord(index).m;
      const int32_t n = work.first_n + Math::coord(index).n;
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
