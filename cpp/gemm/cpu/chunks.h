// The panel kernel takes K a chunk at a time. Where integers are cut into digits, each pair of
// digits of the same columns is a chunk of its own.
#pragma once

#include <algorithm>

#include "gemm/cpu/choice.h"
#include "gemm/cpu/scratch.h"

namespace fewbits::gemm::cpu {

class Chunks {
 public:
  Chunks(const Kernels& kernels, const Choice& choice, int32_t k, bool packs_a)
      : arithmetic(choice.arithmetic),
        per_word(integers_per_word(kernels, choice.arithmetic)),
        // With AMX, a chunk of a panel stays in L1.
        segment(arithmetic == Arithmetic::kScaled || arithmetic == Arithmetic::kHalfwords
                    ? choice.segment
                    : (choice.takes_tiles ? kChunkWords / 2 : kChunkWords) * per_word),
        columns(arithmetic == Arithmetic::kScaled ? kChunkWords * per_word / segment * segment
                                                  : segment),
        word_multiple(choice.takes_tiles ? kTileSide : 1),
        k_(k),
        row_digits_(std::max(choice.digits[packs_a], 1)),
        lane_digits_(std::max(choice.digits[!packs_a], 1)) {}

  static int integers_per_word(const Kernels& kernels, Arithmetic arithmetic) {
    if (arithmetic == Arithmetic::kFloat) return 1;
    return has_codes(arithmetic) ? kernels.integers_per_word : 2;
  }

  // Returns whether the words hold integer codes, whose zero points are subtracted from the sums.
  static bool has_codes(Arithmetic arithmetic) {
    return arithmetic == Arithmetic::kInteger || arithmetic == Arithmetic::kScaled;
  }

  int64_t count() const { return ceil_div(int64_t{k_}, columns) * row_digits_ * lane_digits_; }
  int32_t first_column(int64_t chunk) const {
    return static_cast<int32_t>(chunk >> (row_digits_ + lane_digits_ - 2)) * columns;
  }
  int depth(int64_t chunk) const { return std::min(columns, k_ - first_column(chunk)); }
  int words(int64_t chunk) const {
    return round_up(ceil_div(depth(chunk), per_word), word_multiple);
  }

  Digit digit(int64_t chunk, bool of_lanes) const {
    if ((of_lanes ? lane_digits_ : row_digits_) == 1) return Digit::kWhole;
    return (of_lanes ? chunk : chunk / lane_digits_) % 2 == 0 ? Digit::kLow : Digit::kHigh;
  }
  // The chunk's sums count in units of 2^shift.
  int shift(int64_t chunk) const {
    return 8 * ((digit(chunk, false) == Digit::kHigh) + (digit(chunk, true) == Digit::kHigh));
  }
  bool has_earlier_rows(int64_t chunk) const { return lane_digits_ == 2 && chunk % 2 == 1; }

  const Arithmetic arithmetic;
  const int per_word, segment, columns, word_multiple;

 private:
  const int32_t k_;
  const int row_digits_, lane_digits_;
};

}  // namespace fewbits::gemm::cpu
