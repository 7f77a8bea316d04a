// This requantizes integer sums to 8-bit codes in half the time of finish.h's loops, with the same
// bits. The rows must share their factor, their scale, and an integer zero point that is added
// before rounding, as a convolution's do. What depends only on the column is then computed once,
// and ReLU becomes the lower end of the clamp.
#pragma once

#include "gemm/cpu/isa/words.h"

#if defined(__AVX2__)
namespace fewbits::gemm::cpu::FEWBITS_ISA {

#define FB_FOR_VECTORS FB_UNROLL for (int v = 0; v < kVectors; ++v)

#if defined(__AVX512F__)
FB_INLINE Register nearest_integers(Floats x) { return _mm512_maskz_cvtps_epi32(0xffff, x); }
#else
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

FB_INLINE Ints in_order(Register bytes) {
  return pick(Ints(bytes), lane_numbers() % (kLanes / 4) * 4 + lane_numbers() / (kLanes / 4));
}

// It handles `count` columns from `first` as kVectors vectors, whose long dependency chains
// overlap.
template <int kVectors>
class Requantizer {
 public:
  FB_INLINE void prepare(const Problem& problem, const Results& results, int first, int count) {
    const numeric::Codec& codec = *problem.d.values.element.codec;
    Floats floors[kVectors];
    Ints is_extreme{};
    FB_FOR_VECTORS {
      const int j = first + v * kLanes;
      const Floats scale = load<Floats>(results.d_scales[0] + j);
      scales_[v] = scale == 0 ? numeric::infinity<Floats>() : scale;
      reciprocals_[v] = 1 / scales_[v];
      factors_[v] = *results.row_factors[0] * load<Floats>(results.column_factors + j);
      bias_[v] = load<Floats>(results.bias + j);
      zeros_[v] =
          results.d_zero_points.data ? load<Floats>(results.d_zero_points[0] + j) : Floats{};
      floors[v] = broadcast(codec.lowest);
      if (problem.function == Function::kRelu) floors[v] = Lanes::at_least(floors[v], zeros_[v]);
      const Floats reach = numeric::magnitude(factors_[v]) * 0x1p31f + numeric::magnitude(bias_[v]);
      is_extreme |= ~((scale > 0x1p-60f) & (scale < 0x1p60f) & (reach < scale * 0x1.fp30f)) &
                    (lane_numbers() < count - v * kLanes);
    }
    is_moderate_ = !results.c.data && is_zero(is_extreme);
    is_signed_ = problem.d.values.element.storage == Storage::kSigned;
    const Floats ceilings[] = {broadcast(codec.highest)};
    lowest_ = is_signed_ ? nearest_bytes<true>(floors) : nearest_bytes<false>(floors);
    highest_ = is_signed_ ? nearest_bytes<true>(ceilings) : nearest_bytes<false>(ceilings);
  }

  // Returns whether there is no C, and no sum can give a NaN or a quotient beyond int32.
  FB_INLINE bool is_moderate() const { return is_moderate_; }

  // With a correctly rounded reciprocal, one Newton step gives the bits of a division (Markstein).
  // On Ice Lake, the divider alone takes twice as long as all of this.
  FB_INLINE Floats moderate_code(Ints sums, int v) const {
    const Floats y = to_floats(sums) * factors_[v] + bias_[v], guess = y * reciprocals_[v];
    return multiply_add(guess, multiply_add(y, -guess, scales_[v]), reciprocals_[v]) + zeros_[v];
  }

  FB_INLINE Floats any_code(Ints sums, Floats addend, int v) const {
    const Floats t = (to_floats(sums) * factors_[v] + addend + bias_[v]) / scales_[v];
    return Lanes::at_most((t == t ? t : Floats{}) + zeros_[v], broadcast(255));
  }

  FB_INLINE Ints bytes(const Floats (&codes)[kVectors]) const {
    return in_order(is_signed_
                        ? clamp_bytes<true>(nearest_bytes<true>(codes), lowest_, highest_)
                        : clamp_bytes<false>(nearest_bytes<false>(codes), lowest_, highest_));
  }

 private:
  using Lanes = numeric::Lanes<Floats>;
  Floats factors_[kVectors], bias_[kVectors], scales_[kVectors], reciprocals_[kVectors];
  Floats zeros_[kVectors];
  Register lowest_, highest_;
  bool is_moderate_, is_signed_;
};

template <int kVectors>
void requantize_columns(const Problem& problem, const Results& shared, int first, int count) {
  const Results results = shared;
  Requantizer<kVectors> requantizer;
  requantizer.prepare(problem, results, first, count);
  const auto for_each_row = [&](auto code) __attribute__((always_inline)) {
    for (int row = 0; row < results.rows; ++row) {
      Floats codes[kVectors];
      FB_FOR_VECTORS codes[v] = code(load<Ints>(results.sums[row] + first + v * kLanes), row, v);
      store_up_to(results.destination_of(row) + first, requantizer.bytes(codes), count);
    }
  };
  if (requantizer.is_moderate()) {
    return for_each_row([&](Ints sums, int, int v) __attribute__((always_inline)) {
      return requantizer.moderate_code(sums, v);
    });
  }
  const Floats beta = broadcast(problem.beta.real);
  for_each_row([&](Ints sums, int row, int v) __attribute__((always_inline)) {
    const Floats addend =
        results.c.data ? beta * load<Floats>(results.c[row] + first + v * kLanes) : Floats{};
    return requantizer.any_code(sums, addend, v);
  });
}

#undef FB_FOR_VECTORS

inline void requantize(const Problem& problem, const Results& results) {
  for (int first = 0, count; first < results.columns; first += count) {
    count = lesser(results.columns - first, 4 * kLanes);
    if (count > 3 * kLanes) {
      requantize_columns<4>(problem, results, first, count);
    } else if (count > kLanes) {
      count = lesser(count, 2 * kLanes);
      requantize_columns<2>(problem, results, first, count);
    } else {
      requantize_columns<1>(problem, results, first, count);
    }
  }
}

inline bool has_alike_rows(const Problem& problem, const Results& results) {
  const Matrix& zeros = problem.d.zero_points;
  return results.are_integers && results.row_factors.pitch == 0 && results.d_scales.pitch == 0 &&
         (!zeros.is_present() || (zeros.element.is_integer() && !problem.d.zero_point_after));
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
#endif
