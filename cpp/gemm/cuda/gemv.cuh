// The GEMV: a product in which one operand has few rows. That one is "short", and the other, which
// is read once and as it is, "long". The warps of a block share out the K of a few long rows, and
// add up their sums at the end. It takes any formats.
//
// Layouts: any strides.
// Tile:    a thread takes a rectangle of the long operand, whose runs are 8 or 16 codes.
//          Neighbouring threads take neighbours in memory.
// Speed:   with one short row, memory and decoding are the limit. With eight, the products are.
#pragma once

#include "gemm/cuda/reader.cuh"

namespace fewbits::gemm {

template <class Config>
struct GemvTile {
  static constexpr int kShortRows = Config::kLongIsA ? Config::kTileN : Config::kTileM;
  static constexpr int kLongRows = Config::kLongIsA ? Config::kTileM : Config::kTileN;
};

template <class Config>
class ScalarDots : GemvTile<Config> {
  using Value = typename Config::Value;
  using Sum = typename Config::Total;
  using GemvTile<Config>::kShortRows;
  static constexpr bool kLongIsA = Config::kLongIsA;
  static constexpr bool kAlongK = kLongIsA ? Config::kAlongKA : Config::kAlongKB;
  static constexpr int kOwnRows = Config::kOwnRows, kOwnDepth = Config::kOwnDepth;
  static constexpr int kRowThreads = GemvTile<Config>::kLongRows / kOwnRows;
  static constexpr int kKThreads = Config::kTileK / kOwnDepth;
  // The threads along K of one warp are this many, and lie this far apart.
  static constexpr int kKStride = kAlongK ? 1 : kRowThreads;
  static constexpr int kKLanes = lesser(kKThreads, 32 / kKStride);

 public:
  static constexpr int kSharers = kKThreads / kKLanes;  // This many warps have a part of each sum.
  static constexpr bool kIsUnscaled = static_cast<Sum>(0.5) == 0;

  static FB_INLINE void prepare() {
    Reader<Config, true>::fill_tables();
    Reader<Config, false>::fill_tables();
  }

  FB_INLINE void add(const Problem& problem, const Work& work) {
    const Rows of_a{work.first_m, work.end_m}, of_b{work.first_n, problem.n};
    const Rows shorts = kLongIsA ? of_b : of_a, longs = kLongIsA ? of_a : of_b;
    const int32_t first_row = longs.first + own_row();
    const int32_t end_k = lesser<int64_t>(int64_t{work.end_step} * Config::kTileK, problem.k);
#pragma unroll 1
    for (uint32_t k = work.first_step * Config::kTileK + k_thread() * kOwnDepth;
         k < end_k && first_row < longs.end; k += Config::kTileK) {
      with_ends<kOwnRows, kOwnDepth>(
          first_row, longs.end, k, end_k,
          [&](int32_t end_row, int32_t end) __attribute__((always_inline)) {
            add_step(problem, work.batch, {first_row, end_row}, shorts, k, end);
          });
    }
  }

  // Moves this warp's sums to shared[sharer][short row][long row].
  template <class Shared>
  FB_INLINE void share(Shared& shared) {
    FB_UNROLL
    for (int index = 0; index < kOwnRows * kShortRows; ++index) {
      Sum sum = sums_[index / kShortRows][index % kShortRows];
      sums_[index / kShortRows][index % kShortRows] = 0;
      FB_UNROLL
      for (int distance = 1; distance < kKLanes; distance *= 2)
        sum += __shfl_xor_sync(~0u, sum, distance * kKStride);
      if (k_thread() % kKLanes == 0)
        shared[k_thread() / kKLanes][index % kShortRows][own_row() + index / kShortRows] = sum;
    }
  }

 private:
  struct Rows {
    int32_t first, end;
  };

  static FB_INLINE int k_thread() { return threadIdx.x / kKStride % kKThreads; }
  static FB_INLINE int own_row() {
    return threadIdx.x / (kAlongK ? kKThreads : 1) % kRowThreads * kOwnRows;
  }

  FB_INLINE void add_step(const Problem& problem, const BatchIndex& batch, Rows longs, Rows shorts,
                          int32_t k, int32_t end_k) {
    Value own[kOwnRows][kOwnDepth];
    Reader<Config, kLongIsA>::read(problem, batch, longs.first, longs.end, k, end_k, own);
    FB_UNROLL
    for (int row = 0; row < kShortRows; ++row) {
      Value other[1][kOwnDepth];
      const int32_t at = lesser(shorts.first + row, shorts.end - 1);
      Reader<Config, !kLongIsA>::read(problem, batch, at, at + 1, k, end_k, other);
      FB_UNROLL
      for (int index = 0; index < kOwnRows * kOwnDepth; ++index) {
        const int i = index % kOwnRows, depth = index / kOwnRows;
        sums_[i][row] = plus_product(own[i][depth], other[0][depth], sums_[i][row]);
      }
    }
  }

  Sum sums_[kOwnRows][kShortRows] = {};
};

template <class Config>
class Gemv : GemvTile<Config> {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    extern __shared__ __align__(1024) uint8_t memory[];
    auto& sums = reinterpret_cast<typename Config::SharedMemory*>(memory)->sums;
    Dots::prepare();
    __syncthreads();
    start_after_previous_kernel<Config>();
    Dots dots;
    Work work;
    int turn = 0;
#pragma unroll 1
    for (Schedule<Config> schedule(problem); schedule.next(problem, work);) {
      dots.add(problem, work);
      // Tiles take turns with two sets of sums, so one barrier for each is enough.
      dots.share(sums[turn ^= 1]);
      __syncthreads();
      write(problem, workspace, work, sums[turn]);
    }
  }

 private:
  using Sum = typename Config::Total;
  using GemvTile<Config>::kShortRows;
  using GemvTile<Config>::kLongRows;
  using Dots = ScalarDots<Config>;

  template <class Shared>
  static FB_INLINE void write(const Problem& problem, void* workspace, const Work& work,
                              const Shared& sums) {
#pragma unroll 1
    for (int index = threadIdx.x; index < kLongRows * kShortRows; index += blockDim.x) {
      const int long_row = index % kLongRows, short_row = index / kLongRows;
      const int32_t m = work.first_m + (Config::kLongIsA ? long_row : short_row);
      const int32_t n = work.first_n + (Config::kLongIsA ? short_row : long_row);
      if (m >= work.end_m || n >= problem.n) continue;
      Sum sum = 0;
      FB_UNROLL
      for (int warp = 0; warp < Dots::kSharers; ++warp) sum += sums[warp][short_row][long_row];
      if constexpr (Config::kSlicing == Slicing::kInWorkspace) {
        static_cast<Sum*>(workspace)[workspace_index<Config>(problem, work, work.slice, m, n)] =
            sum;
      } else {
        write_result<Sum, NeedsOf<Config>>(problem, work.batch, m, n, {sum, 0}, Dots::kIsUnscaled);
      }
    }
  }
};

}  // namespace fewbits::gemm
