// The GEMM with a simulated accumulator, whose arithmetic is in gemm/accumulate.h.
//
// Layouts: any strides. Either operand may be a convolution's patches.
// Tile:    up to 128 x 128, with 16 to 64 elements of K. A block of 16 x 16 threads decodes a tile
//          of each operand into shared memory, and each thread keeps a square of sums in registers.
//          They are floats where chunks are single products and float32 has digits to spare, and
//          otherwise doubles.
// Speed:   the integer instructions of the rounding are the limit.
#pragma once

#include "gemm/accumulate.h"
#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
class Accumulate {
 public:
  static FB_INLINE void run(const Problem& problem, void*) {
    extern __shared__ __align__(16) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    Work work;
    for (Schedule<Config> schedule(problem); schedule.next(problem, work);) {
      Accumulate square(problem);
      for (int32_t k = 0; k < problem.k; k += kTileK) {
        const int depth = lesser(kTileK, problem.k - k);
        __syncthreads();
        decode<Config::kTileM, Config::kAlongKA, kGathered<Config> == Gathered::kA>(
            problem, problem.a, work.batch, work.first_m, work.end_m, k, depth, shared.a);
        decode<Config::kTileN, Config::kAlongKB, kGathered<Config> == Gathered::kB>(
            problem, problem.b, work.batch, work.first_n, problem.n, k, depth, shared.b);
        __syncthreads();
        square.add(problem, work, shared, k, depth);
      }
      square.write(problem, work);
    }
  }

 private:
  using Shared = typename Config::SharedMemory;
  using Real = typename Config::Sum;
  static constexpr int kSide = 16, kThreads = kSide * kSide, kTileK = Config::kTileK;
  static constexpr int kRows = Config::kTileM / kSide, kColumns = Config::kTileN / kSide;
  static constexpr int kSums = kRows * kColumns;

  FB_INLINE explicit Accumulate(const Problem& problem) : left_(problem.accumulator.chunk) {
    FB_UNROLL
    for (int index = 0; index < kSums; ++index) sums_[index] = 0, partials_[index] = kEmptyPartial;
  }

  static FB_INLINE int row_of(int index) { return threadIdx.x / kSide * kRows + index / kColumns; }
  static FB_INLINE int column_of(int index) {
    return threadIdx.x % kSide * kColumns + index % kColumns;
  }

  // What lies past an end repeats the last element, and is never used.
  template <int kTileRows, bool kAlongK, bool kIsGathered, class Tile>
  static FB_INLINE void decode(const Problem& problem, const Factor& operand,
                               const BatchIndex& batch, int32_t first_row, int32_t end_row,
                               int32_t first_k, int depth, Tile& tile) {
#pragma unroll 4
    for (int first = 0; first < kTileRows * kTileK; first += kThreads) {
      const int index = first + threadIdx.x;
      const int tile_row = kAlongK ? index / kTileK : index % kTileRows;
      const int k = kAlongK ? index % kTileK : index / kTileRows;
      const int32_t row = lesser(first_row + tile_row, end_row - 1),
                    column = first_k + lesser(k, depth - 1);
      if constexpr (kIsGathered) {
        tile[0][k][tile_row] = problem.gathered_term<Real>(operand, batch, row, column);
      } else {
        tile[0][k][tile_row] = accumulated_term<Real>(operand, batch, row, column);
      }
    }
  }

  FB_INLINE void add(const Problem& problem, const Work& work, const Shared& shared,
                     int32_t first_k, int depth) {
#pragma unroll 1
    for (int k = 0; k < depth; ++k) {
      FB_UNROLL
      for (int index = 0; index < kSums; ++index) {
        const Real a = shared.a[0][k][row_of(index)], b = shared.b[0][k][column_of(index)];
        if constexpr (kIsDouble<Real>) {
          partials_[index] += a * b;
        } else {
          sums_[index] = round(multiply_add_to_odd(a, b, sums_[index]));
        }
      }
      if constexpr (kIsDouble<Real>) {
        if (--left_ == 0 || first_k + k + 1 == problem.k) end_chunk(problem, work);
      }
    }
  }

  static FB_INLINE const numeric::Codec& codec() { return *kFormats<Config>.accumulator.codec; }

  // Returns whether infinity follows the format's top binade, and scaling can move that binade to
  // the top of float32.
  static FB_INLINE bool overflows_as_float32() {
    return codec().overflow == numeric::Overflow::kInfinity && codec().max_exponent >= 1 &&
           codec().max_exponent > codec().min_exponent &&
           codec().max_exponent - codec().min_exponent < 126;
  }

  static FB_INLINE float round(float x) {
    using namespace numeric;
    if (!minifloat::has_common_grid(codec()) || codec().rounding != Rounding::kNearestEven) {
      return round_to_format(codec(), x, 0.0f);
    }
    // This is round_common, except that the sign goes back in one instruction. Only five
    // instructions are then of the kind that runs at half rate.
    float rounded;
    if (overflows_as_float32()) {
      // Multiplications take the place of both the clamp and the test, and run at full rate.
      const int top = codec().max_exponent + 1;
      const float share = __saturatef(magnitude(x) * power_of_two<float>(-top));
      const float power = bit_cast<float>(greater(
          bits_of(binade(share)), bits_of(power_of_two<float>(codec().min_exponent - top))));
      const float lift = power_of_two<float>(Ieee<float>::kMantissa - codec().mantissa + top);
      rounded = fmaf(power, -lift, fmaf(power, lift, magnitude(x)));
      rounded = rounded * power_of_two<float>(128 - top) * power_of_two<float>(top - 128);
    } else {
      const float size = Lanes<float>::at_most(magnitude(x), splat<float>(clamped_size(codec())));
      rounded = limit_size(codec(), minifloat::round_by_adding(
                                        codec(), size, minifloat::power_below(codec(), size)));
    }
    return bit_cast<float>(
        Lanes<float>::blend_bits(bits_of(rounded), bits_of(x), Ieee<float>::kMagnitudeMask));
  }

  FB_INLINE void end_chunk(const Problem& problem, const Work& work) {
    if (Config::kStochastic && roundings_ % kRoundingsPerDraw == 0) {
      FB_UNROLL
      for (int index = 0; index < kSums; ++index) {
        const uint64_t first = first_draw(problem, work.batch, work.first_m + row_of(index),
                                          work.first_n + column_of(index));
        numeric::philox(*problem.accumulator.seed, first + roundings_ / kRoundingsPerDraw,
                        random_[index]);
      }
    }
    numeric::Doubt<double> doubt;
    double rounded[kSums];
    FB_UNROLL
    for (int index = 0; index < kSums; ++index) {
      const int64_t first_bits = Config::kStochastic ? numeric::take_half(random_[index]) : 0;
      const double lifted = numeric::lift_first_bits<double>(first_bits, codec().random_bits);
      rounded[index] = add_partial(codec(), sums_[index], partials_[index],
                                   numeric::FirstBits<double>{lifted, &doubt});
    }
    if (Config::kStochastic && __builtin_expect(doubt.is_raised(), false)) {
      FB_UNROLL
      for (int index = 0; index < kSums; ++index) {
        const double threshold =
            threshold_of(problem, work.batch, work.first_m + row_of(index),
                         work.first_n + column_of(index), roundings_, codec().random_bits);
        rounded[index] = add_partial(codec(), sums_[index], partials_[index], threshold);
      }
    }
    FB_UNROLL
    for (int index = 0; index < kSums; ++index)
      sums_[index] = rounded[index], partials_[index] = kEmptyPartial;
    left_ = problem.accumulator.chunk;
    ++roundings_;
  }

  FB_INLINE void write(const Problem& problem, const Work& work) const {
    // A copy on the stack lets the loop stay rolled, since the general epilogue is long.
    Real kept[kSums];
    FB_UNROLL
    for (int index = 0; index < kSums; ++index) kept[index] = sums_[index];
#pragma unroll 1
    for (int index = 0; index < kSums; ++index) {
      const int32_t m = work.first_m + row_of(index), n = work.first_n + column_of(index);
      if (m < work.end_m && n < problem.n) {
        write_result<Real, NeedsOf<Config>>(problem, work.batch, m, n, {kept[index], 0}, false);
      }
    }
  }

  Real sums_[kSums];
  double partials_[kSums];
  uint32_t random_[kSums][4] = {};
  int32_t left_;  // products, until the chunk ends
  uint32_t roundings_ = 0;
};

}  // namespace fewbits::gemm
