// How mma.sync reads operands that both lie across K, as those of a weight's gradient do.
//
// A tile has a row for each element of K, in swizzled panels of up to 128 bytes, and ldmatrix
// transposes it. That moves pairs of bytes, so 8-bit operands come out with the even rows of each
// 16 first, and with K in another order. The latter is the same for both, and so changes no sum.
#pragma once

#include "gemm/cuda/fragment.cuh"
#include "gemm/cuda/staged.cuh"

namespace fewbits::gemm {

template <class Config, bool kIsA>
class AcrossK {
  static constexpr int kSize = Config::kElementBytes;
  static constexpr int kBytes = (kIsA ? Config::kTileM : Config::kTileN) * kSize;
  static constexpr int kRowBytes = lesser(kBytes, 128), kVectors = kBytes / 16;

 public:
  FB_INLINE AcrossK(const Problem& problem, const Work& work, int = 0) {
    const TilePlace<Config, kIsA> from(problem, work);
    const int32_t row = from.first_row + own_byte() / kSize;
    first_ = values(problem).data + (values(problem).offset(from.batch, row, own_k()) >> 3);
    depth_ = row < from.end_row ? problem.k - own_k() : 0;
  }

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                      typename Config::Stage& stage) const {
    constexpr int kAtOnce = Config::kThreads / kVectors;
    const int64_t stride = values(problem).column.stride >> 3;
    const uint8_t* from = first_ + step * Config::kTileK * stride;
    const int32_t left = step < work.end_step ? depth_ - step * Config::kTileK : 0;
    share_out<Config::kTileK, kAtOnce>(own_k(), [&](int pass, int k) {
      ptx::copy_16_bytes(ptx::shared_address(kIsA ? stage.a : stage.b) + place(k, own_byte()), from,
                         pass * kAtOnce < left ? 16 : 0);
      from += kAtOnce * stride;
    });
  }

  // Loads 16 rows by 32 bytes of K: one operand of an instruction if it is A, and else two.
  static FB_INLINE void load_fragments(uint32_t (&words)[4], const uint8_t* tile, int first_row,
                                       int first_byte_of_k) {
    const int lane = ptx::lane_index(), first_k = first_byte_of_k / kSize;
    if constexpr (kSize == 2) {
      const int k = lane % 8 + (kIsA ? lane / 16 : lane / 8 % 2) * 8;
      const int row = first_row + (kIsA ? lane / 8 % 2 : lane / 16) * 8;
      ptx::load_transposed_matrices(words, ptx::shared_address(tile) + place(first_k + k, 2 * row));
    } else {
      uint32_t pairs[4];
      ptx::load_transposed_matrices(pairs,
                                    ptx::shared_address(tile) + place(first_k + lane, first_row));
      FB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int is_odd = kIsA ? i % 2 : i / 2, half = kIsA ? i / 2 : i % 2;
        words[i] = ptx::permute(pairs[2 * half], pairs[2 * half + 1], is_odd ? 0x7531 : 0x6420);
      }
    }
  }

  // Returns the sum of one row's 8-bit codes.
  template <bool kSigned>
  static FB_INLINE int32_t sum_of_row(const uint8_t* tile, int row) {
    int32_t sum = 0;
#pragma unroll 16
    for (int k = 0; k < Config::kTileK; ++k) {
      sum += kSigned ? static_cast<int8_t>(tile[place(k, row)]) : tile[place(k, row)];
    }
    return sum;
  }

 private:
  static FB_INLINE const Matrix& values(const Problem& problem) {
    return kIsA ? problem.a.values : problem.b.values;
  }
  static FB_INLINE int own_k() { return threadIdx.x / kVectors; }
  static FB_INLINE int own_byte() { return threadIdx.x % kVectors * 16; }

  static FB_INLINE uint32_t place(uint32_t k, uint32_t byte) {
    return byte / kRowBytes * kRowBytes * Config::kTileK + swizzled<kRowBytes>(k, byte % kRowBytes);
  }

  const uint8_t* first_;
  int32_t depth_;
};

// Moves the sums of 8-bit operands to where fragment.cuh has them. Of each 16 x 16, lane 4g + t has
// rows 2g and 2g + 1 and columns 4t to 4t + 3, with sum 4j + 2h + e at (2g + h, 4t + 2e + j).
template <class Total, int kCount>
FB_INLINE void unshuffle(Total (&totals)[kCount]) {
  const int g = ptx::lane_index() / 4, t = ptx::lane_index() % 4;
  FB_UNROLL
  for (int first = 0; first < kCount; first += 8) {
    Total moved[8] = {};
    FB_UNROLL
    for (int i = 0; i < 32; ++i) {
      const int to = i / 4, source = 4 * (g / 2 + to / 2 % 2 * 4) + to / 4 * 2 + t / 2;
      const Total sum = __shfl_sync(~0u, totals[first + to % 2 * 4 + i % 4], source);
      if (i % 4 == g % 2 * 2 + t % 2) moved[to] = sum;
    }
    FB_UNROLL
    for (int i = 0; i < 8; ++i) totals[first + i] = moved[i];
  }
}

}  // namespace fewbits::gemm
