// Reads C for one chunk of a warp's fragment.
#pragma once

#include "gemm/cuda/epilogue_operands.cuh"

namespace fewbits::gemm {

// Where a lane's two neighbouring columns are one aligned access, it loads all its pairs at once,
// from two addresses. EpilogueOperands has brought them into L2. Otherwise it loads each element
// when that is needed.
template <class Config, int kCount>
class Addends {
 public:
  FB_INLINE Addends(const Problem& problem, const Work& work, EpilogueOperands<Config> operands,
                    int first_row, int first_column) {
    if constexpr (kInPairs) {
      const Matrix& c = problem.c.values;
      FB_UNROLL
      for (int below = 0; below < 2; ++below) {
        const TileCoord at = coord_of<Config>(first_row, first_column, 2 * below);
        const int32_t n = work.first_n + at.n;
        const uint8_t* first =
            c.data + (c.offset(work.batch, operands.read_row(work, at.m), n) >> 3);
        FB_UNROLL
        for (int i = 0; i < kCount / 4; ++i) {
          pairs_[2 * i + below] =
              8 * i < problem.n - n ? load_bits(first + i * kBits, 0, 2 * kBits) : 0;
        }
      }
    }
  }

  // Returns beta times the element that goes with sum `index`, which lies at that place.
  FB_INLINE float value(const Problem& problem, const Work& work, EpilogueOperands<Config> operands,
                        TileCoord at, int index) const {
    const Operand& format = kFormats<Config>.c;
    if constexpr (kFormats<Config>.c.values.element.storage == Storage::kAbsent) return 0;
    const int32_t m = operands.read_row(work, at.m), n = column_of_b(problem, work, at.n);
    float c;
    if constexpr (kInPairs) {
      c = value_of<float>(format.values.element,
                          pairs_[index / 2] >> index % 2 * kBits & (1u << kBits) - 1);
    } else {
      c = load_as(format.values, 0.0f, problem.c.values, work.batch, m, n);
    }
    c -= load_as(format.zero_points, 0.0f, problem.c.zero_points, work.batch, m, n);
    return c * scale_as(format, problem.c, work.batch, m, n) *
           static_cast<float>(problem.beta.real);
  }

 private:
  static constexpr bool kInPairs = Config::kDenseC && !Config::kSwapped;
  static constexpr int kBits = kFormats<Config>.c.values.element.bits;

  uint32_t pairs_[kCount / 2];
};

}  // namespace fewbits::gemm
