// Integer sums to 8-bit codes in half the time of finish.h's loops, and with the same bits. It is
// for rows that share their factor, their scale and a whole zero point that is added before
// rounding, as a convolution's do: what depends on the column alone is worked out once, and ReLU is
// the clamp's lower end.
#pragma once

#include "gemm/cpu/isa/words.h"

#if defined(__AVX2__)
namespace fewbits::gemm::cpu::FEWBITS_ISA {

#define FB_FOR_VECTORS FB_UNROLL for (int v = 0; v < kVectors; ++v)

#if defined(__AVX512F__)
#define FB_X86(name) _mm512_##name
using Register = __m512i;
FB_INLINE Register nearest_integers(Floats x) { return _mm512_maskz_cvtps_epi32(0xffff, x); }
#else
#define FB_X86(name) _mm256_##name
using Register = __m256i;
FB_INLINE Register nearest_integers(Floats x) { return _mm256_cvtps_epi32(x); }
#endif

// Rounds and saturates. The bytes come in the order that in_order() undoes.
template <bool kIsSigned, int kVectors>
FB_INLINE Register nearest_bytes(const Floats (&x)[kVectors]) {
  Register whole[4];
  FB_UNROLL
  for (int v = 0; v < 4; ++v) whole[v] = nearest_integers(x[v % kVectors]);
  const Register low = FB_X86(packs_epi32)(whole[0], whole[1]),
                 high = FB_X86(packs_epi32)(whole[2], whole[3]);
  return kIsSigned ? FB_X86(packs_epi16)(low, high) : FB_X86(packus_epi16)(low, high);
}

template <bool kIsSigned>
FB_INLINE Register clamp_bytes(Register bytes, Register lowest, Register highest) {
  return kIsSigned ? FB_X86(min_epi8)(FB_X86(max_epi8)(bytes, lowest), highest)
                   : FB_X86(min_epu8)(FB_X86(max_epu8)(bytes, lowest), highest);
}

#undef FB_X86

FB_INLINE Ints in_order(Register bytes) {
  return pick(Ints(bytes), lane_numbers() % (kLanes / 4) * 4 + lane_numbers() / (kLanes / 4));
}

// `count` columns from `first`, which take kVectors vectors. Their long chains overlap.
template <bool kIsSigned, int kVectors>
void requantize_columns(const Problem& problem, const Results& shared, int first, int count) {
  using Lanes = numeric::Lanes<Floats>;
  const Results results = shared;
  const numeric::Codec& codec = *problem.d.values.element.codec;
  Floats factors[kVectors], bias[kVectors], scales[kVectors], reciprocals[kVectors];
  Floats zeros[kVectors], floors[kVectors];
  Ints is_extreme{};
  FB_FOR_VECTORS {
    const int j = first + v * kLanes;
    const Floats scale = load<Floats>(results.d_scales[0] + j);
    scales[v] = scale == 0 ? numeric::infinity<Floats>() : scale;
    reciprocals[v] = 1 / scales[v];
    factors[v] = *results.row_factors[0] * load<Floats>(results.column_factors + j);
    bias[v] = load<Floats>(results.bias + j);
    zeros[v] = results.d_zero_points.data ? load<Floats>(results.d_zero_points[0] + j) : Floats{};
    floors[v] = broadcast(codec.lowest);
    if (problem.activation == Activation::kRelu) floors[v] = Lanes::at_least(floors[v], zeros[v]);
    const Floats reach = numeric::magnitude(factors[v]) * 0x1p31f + numeric::magnitude(bias[v]);
    is_extreme |= ~((scale > 0x1p-60f) & (scale < 0x1p60f) & (reach < scale * 0x1.fp30f)) &
                  (lane_numbers() < count - v * kLanes);
  }
  const Floats ceilings[] = {broadcast(codec.highest)}, beta = broadcast(problem.beta.real);
  const Register lowest = nearest_bytes<kIsSigned>(floors),
                 highest = nearest_bytes<kIsSigned>(ceilings);
  // `code` takes a scaled sum to what is rounded, which must fit int32 or be negative.
  const auto for_each_row = [&](auto code) __attribute__((always_inline)) {
    for (int row = 0; row < results.rows; ++row) {
      Floats y[kVectors];
      FB_FOR_VECTORS {
        const int j = first + v * kLanes;
        y[v] = code(to_floats(load<Ints>(results.sums[row] + j)) * factors[v], row, j, v);
      }
      const Register bytes = clamp_bytes<kIsSigned>(nearest_bytes<kIsSigned>(y), lowest, highest);
      store_up_to(results.destination[row] + first, in_order(bytes), count);
    }
  };
  if (!results.c.data && is_zero(is_extreme)) {
    // With a correctly rounded reciprocal, one step of Newton's gives the division's bits
    // (Markstein). On Ice Lake the divider alone takes twice as long as this whole loop.
    return for_each_row([&](Floats y, int, int, int v) __attribute__((always_inline)) {
      y += bias[v];
      const Floats guess = y * reciprocals[v];
      return multiply_add(guess, multiply_add(y, -guess, scales[v]), reciprocals[v]) + zeros[v];
    });
  }
  for_each_row([&](Floats y, int row, int j, int v) __attribute__((always_inline)) {
    if (results.c.data) y += beta * load<Floats>(results.c[row] + j);
    y = (y + bias[v]) / scales[v];
    return Lanes::at_most((y == y ? y : Floats{}) + zeros[v], ceilings[0]);
  });
}

#undef FB_FOR_VECTORS

template <bool kIsSigned>
void requantize(const Problem& problem, const Results& results) {
  for (int first = 0, count; first < results.columns; first += count) {
    count = lesser(results.columns - first, 4 * kLanes);
    if (count > 3 * kLanes) {
      requantize_columns<kIsSigned, 4>(problem, results, first, count);
    } else if (count > kLanes) {
      count = lesser(count, 2 * kLanes);
      requantize_columns<kIsSigned, 2>(problem, results, first, count);
    } else {
      requantize_columns<kIsSigned, 1>(problem, results, first, count);
    }
  }
}

// D must be scaled 8-bit integers that round to nearest even. Returns whether the rows were alike.
inline bool requantized(const Problem& problem, const Results& results) {
  const Matrix& zeros = problem.d.zero_points;
  if (!results.are_integers || results.row_factors.pitch != 0 || results.d_scales.pitch != 0 ||
      (zeros.is_present() && (!zeros.element.is_integer() || problem.zero_point_after))) {
    return false;
  }
  const bool is_signed = problem.d.values.element.storage == Storage::kSigned;
  (is_signed ? requantize<true> : requantize<false>)(problem, results);
  return true;
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
#endif
