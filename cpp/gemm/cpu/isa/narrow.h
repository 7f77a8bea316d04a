// These loops narrow floats to the 16-bit numbers of a word, and widen the sums of such words.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

// Returns the low 16 bits of each lane of `first`, and then those of `second`.
FB_INLINE Ints join_halfwords(Ints first, Ints second) {
#if defined(__AVX512F__)
  const Ints picks = lane_numbers() * 0x00040004 + 0x00020000;
  return Ints(_mm512_permutex2var_epi16(__m512i(first), __m512i(picks), __m512i(second)));
#elif defined(__AVX2__)
  const __m256i quarters = _mm256_packus_epi32(__m256i(first & 0xffff), __m256i(second & 0xffff));
  return Ints(_mm256_permute4x64_epi64(quarters, 0xd8));
#else
  return (numeric::every_other<0>(first, second) & 0xffff) | numeric::every_other<1>(first, second)
                                                                 << 16;
#endif
}

template <class Narrow>
FB_INLINE void narrow_rows(Rows<const float> values, int rows, int count, Rows<int32_t> out,
                           Narrow narrow) {
  for (int row = 0; row < rows; ++row) {
    const float* from = values[row];
    int32_t* to = out[row];
    for (int j = 0; j < count; j += 2 * kLanes, to += kLanes) {
      store(to, join_halfwords(narrow(load<Floats>(from + j)),
                               narrow(load<Floats>(from + j + kLanes))));
    }
  }
}

inline void to_bfloat16(Rows<const float> values, int rows, int count, Rows<int32_t> out) {
  narrow_rows(values, rows, count, out, [](Floats x) FB_LAMBDA { return numeric::to_bfloat16(x); });
}

inline void to_halfwords(Digit digit, Rows<const float> values, int rows, int count,
                         Rows<int32_t> out) {
  narrow_rows(values, rows, count, out, [digit](Floats x) FB_LAMBDA {
    const Ints whole = numeric::Lanes<Floats>::to_int(x);
    if (digit == Digit::kWhole) return whole;
    return digit == Digit::kLow ? ((whole + 128) & 0xff) - 128 : (whole + 128) >> 8;
  });
}

inline float least_size(const float* values, int64_t count) {
  Unsigned least = Unsigned(numeric::infinity<Floats>()) - 1;
  for (int64_t i = 0; i < count; i += kLanes) {
    least = lesser(least, Unsigned(numeric::magnitude(load<Floats>(values + i))) - 1);
  }
  for (int lane = 1; lane < kLanes; ++lane) least[0] = lesser(least[0], least[lane]);
  return bit_cast<float>(least[0] + 1);
}

// Doubling a pattern drops its sign, and subtracting 1 then makes zero the largest of all.
inline void find_tiny(Rows<const int32_t> pairs, int rows, int words, int32_t* out) {
  using Patterns = uint16_t __attribute__((vector_size(kVectorBytes)));
  for (int row = 0; row < rows; ++row) {
    Patterns least = ~Patterns{};
    _Pragma("GCC unroll 4") for (int j = 0; j < words; j += kLanes) {
      const Patterns x = load<Patterns>(pairs[row] + j);
      least = lesser<Patterns>(least, x + x - 1);
    }
    const Ints is_tiny =
        Ints(least < static_cast<uint16_t>((bit_cast<int32_t>(kTinyBound) >> 15) - 1));
    out[row] = numeric::Lanes<Floats>::any(is_tiny != 0);
  }
}

using Totals = int64_t __attribute__((vector_size(2 * kVectorBytes)));

inline void add_to_wide(const int32_t* sums, int count, int shift, int64_t* totals) {
  for (int j = 0; j < count; j += kLanes) {
    const Totals wide = __builtin_convertvector(load<Ints>(sums + j), Totals);
    store(totals + j, load<Totals>(totals + j) + (wide << shift));
  }
}

inline void multiply_row_exactly(const PanelProduct& shared) {
  using HalfFloats = float __attribute__((vector_size(kVectorBytes / 2)));
  using Doubles = double __attribute__((vector_size(kVectorBytes)));
  const PanelProduct job = shared;
  for (int lane = 0; lane < job.lanes; lane += kLanes) {
    int32_t* const to = job.sums.data + 2 * lane;
    Doubles sums[2] = {};
    if (job.accumulate) sums[0] = load<Doubles>(to), sums[1] = load<Doubles>(to + kLanes);
    for (int word = 0; word < job.words; ++word) {
      const double x = bit_cast<float>(job.rows.data[word]);
      FB_UNROLL
      for (int half = 0; half < 2; ++half) {
        const HalfFloats y = load<HalfFloats>(job.panel[word] + lane + half * kLanes / 2);
#if defined(__AVX512F__)
        sums[half] += x * _mm512_maskz_cvtps_pd(0xff, y);
#elif defined(__AVX2__)
        sums[half] += x * _mm256_cvtps_pd(y);
#else
        sums[half] += x * __builtin_convertvector(y, Doubles);
#endif
      }
    }
    store(to, sums[0]), store(to + kLanes, sums[1]);
  }
}

inline void wide_to_floats(const int64_t* totals, int count, float* out) {
  for (int j = 0; j < count; j += kLanes) {
    store(out + j, __builtin_convertvector(load<Totals>(totals + j), Floats));
  }
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
