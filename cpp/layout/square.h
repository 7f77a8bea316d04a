// Transposes a square of 16 bytes a side in registers. Every instruction set has vectors that wide.
#pragma once

#include <cstring>
#include <utility>

#include "numeric/prelude.h"

namespace fewbits::layout {

template <class Word>
class Square {
 public:
  static constexpr int64_t kSide = 16 / sizeof(Word);

  // It reads a whole square, and writes the first `count` rows.
  static FB_INLINE void transpose(const Word* from, int64_t from_pitch, Word* to, int64_t to_pitch,
                                  int64_t count) {
    Row rows[kSide], next[kSide];
    FB_UNROLL
    for (int i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + i * from_pitch, 16);
    FB_UNROLL
    for (int round = 0; round < __builtin_ctz(kSide); ++round) {
      FB_UNROLL
      for (int i = 0; i < kSide / 2; ++i) {
        const auto lanes = std::make_index_sequence<kSide>();
        next[2 * i] = zipped<0>(rows[i], rows[i + kSide / 2], lanes);
        next[2 * i + 1] = zipped<kSide / 2>(rows[i], rows[i + kSide / 2], lanes);
      }
      FB_UNROLL
      for (int i = 0; i < kSide; ++i) rows[i] = next[i];
    }
    FB_UNROLL
    for (int i = 0; i < kSide; ++i) {
      if (i < count) std::memcpy(to + i * to_pitch, &rows[i], 16);
    }
  }

 private:
  typedef Word Row __attribute__((vector_size(16)));

  template <int kFirst, size_t... kLanes>
  static FB_INLINE Row zipped(Row a, Row b, std::index_sequence<kLanes...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, (kFirst + kLanes / 2 + kLanes % 2 * kSide)...);
#else
    return __builtin_shuffle(a, b, Row{Word(kFirst + kLanes / 2 + kLanes % 2 * kSide)...});
#endif
  }
};

}  // namespace fewbits::layout
