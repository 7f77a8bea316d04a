// The GEMV for any formats and layouts: a product in which one operand has at most 8 rows. That one
// is "short", and the other, which is read once and as it is, "long".
//
// Layouts: any strides.
// Tile:    a thread takes a rectangle of the long operand, whose runs are 8 or 16 codes.
// Neighbouring
//          threads take neighbours in memory, and those that share rows add up their sums at the
//          end.
// Speed:   with one short row, memory and decoding are the limit. With eight, the products are.
#pragma once

#include "gemm/cuda/reader.cuh"

namespace fewbits::gemm {

template <class Config>
class Gemv {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    Reader<Config, true>::fill_table();
    Reader<Config, false>::fill_table();
    __syncthreads();
    start_after_previous_kernel<Config>();
    Work work;
    if (!Schedule<Config>(problem).next(problem, work)) return;
    const Rows of_a{work.first_m, work.end_m}, of_b{work.first_n, problem.n};
    const Rows shorts = kLongIsA ? of_b : of_a, longs = kLongIsA ? of_a : of_b;
    const int32_t first_row = longs.first + row_thread() * kOwnRows;
    const int32_t end_k = lesser<int64_t>(int64_t{work.end_step} * Config::kTileK, problem.k);
    Sum sums[kOwnRows][kShortRows] = {};
    if (first_row < longs.end) {
#pragma unroll 1
      for (uint32_t k = work.first_step * Config::kTileK + k_thread() * kOwnDepth; k < end_k;
           k += Config::kTileK) {
        Value own[kOwnRows][kOwnDepth];
        Reader<Config, kLongIsA>::read(problem, work.batch, first_row, longs.end, k, end_k, own);
        FB_UNROLL
        for (int row = 0; row < kShortRows; ++row) {
          Value other[1][kOwnDepth];
          Reader<Config, !kLongIsA>::read(problem, work.batch,
                                          lesser(shorts.first + row, shorts.end - 1), shorts.end, k,
                                          end_k, other);
          FB_UNROLL
          for (int index = 0; index < kOwnRows * kOwnDepth; ++index) {
            const int i = index % kOwnRows, depth = index / kOwnRows;
            sums[i][row] = plus_product(own[i][depth], other[0][depth], sums[i][row]);
          }
        }
      }
    }
    share(sums);
    __syncthreads();
    write(problem, workspace, work);
  }

 private:
  using Value = typename Config::Value;
  using Sum = typename Config::Sum;
  static constexpr bool kLongIsA = Config::kLongIsA;
  static constexpr bool kAlongK = kLongIsA ? Config::kAlongKA : Config::kAlongKB;
  static constexpr int kShortRows = kLongIsA ? Config::kTileN : Config::kTileM;
  static constexpr int kLongRows = kLongIsA ? Config::kTileM : Config::kTileN;
  static constexpr int kOwnRows = Config::kOwnRows, kOwnDepth = Config::kOwnDepth;
  static constexpr int kRowThreads = kLongRows / kOwnRows, kKThreads = Config::kTileK / kOwnDepth;
  static constexpr int kThreads = kRowThreads * kKThreads;
  // The threads along K of one warp are this many, and lie this far apart.
  static constexpr int kKStride = kAlongK ? 1 : kRowThreads;
  static constexpr int kKLanes = lesser(kKThreads, 32 / kKStride);

  struct Rows {
    int32_t first, end;
  };

  static FB_INLINE int k_thread() { return threadIdx.x / kKStride % kKThreads; }
  static FB_INLINE int row_thread() {
    return threadIdx.x / (kAlongK ? kKThreads : 1) % kRowThreads;
  }

  static FB_INLINE auto& shared_sums() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return reinterpret_cast<typename Config::SharedMemory*>(memory)->sums;
  }

  static FB_INLINE void share(Sum (&sums)[kOwnRows][kShortRows]) {
    FB_UNROLL
    for (int index = 0; index < kOwnRows * kShortRows; ++index) {
      Sum sum = sums[index / kShortRows][index % kShortRows];
      FB_UNROLL
      for (int distance = 1; distance < kKLanes; distance *= 2)
        sum += __shfl_xor_sync(~0u, sum, distance * kKStride);
      if (k_thread() % kKLanes == 0) {
        const int row = row_thread() * kOwnRows + index / kShortRows;
        shared_sums()[k_thread() / kKLanes][index % kShortRows][row] = sum;
      }
    }
  }

  static FB_INLINE void write(const Problem& problem, void* workspace, const Work& work) {
#pragma unroll 1
    for (int index = threadIdx.x; index < kLongRows * kShortRows; index += kThreads) {
      const int long_row = index % kLongRows, short_row = index / kLongRows;
      const int32_t m = work.first_m + (kLongIsA ? long_row : short_row);
      const int32_t n = work.first_n + (kLongIsA ? short_row : long_row);
      if (m >= work.end_m || n >= problem.n) continue;
      Sum sum = 0;
      FB_UNROLL
      for (int warp = 0; warp < kKThreads / kKLanes; ++warp)
        sum += shared_sums()[warp][short_row][long_row];
      if constexpr (Config::kSlicing == Slicing::kInWorkspace) {
        static_cast<Sum*>(workspace)[workspace_index<Config>(problem, work, work.slice, m, n)] =
            sum;
      } else {
        write_result<Sum, NeedsOf<Config>>(problem, work.batch, m, n, {sum, 0},
                                           problem.sum == gemm::Sum::kInteger);
      }
    }
  }
};

}  // namespace fewbits::gemm
