// The mse rule compares a block's squared error under each of a fixed list of scales. Every back
// end sums the errors in the order of TieredSum, so that all choose the same scale.
#pragma once

#include "quant/operands.h"

namespace fewbits::quant {

inline constexpr int kCandidates = 16;
inline constexpr int kTermsPerSum = 64;

// Returns the factor by which a candidate multiplies the default rule's scale.
FB_INLINE constexpr float candidate_factor(int candidate) {
  // The factors are 1, then 15/16 down to 8/16, then 17/16, and then 9/8 up to 14/8.
  if (candidate <= 8) return static_cast<float>(16 - candidate) / 16;
  return candidate == 9 ? 17.0f / 16 : static_cast<float>(candidate - 1) / 8;
}

// Sums in runs of 64, then those sums in runs of 64, and so on: float32 stays accurate for any
// size of block.
template <class F>
class TieredSum {
 public:
  FB_INLINE void add(F term) {
    tiers_[0] = tiers_[0] + term;
    if (__builtin_expect(++count_ % kTermsPerSum != 0, true)) return;
    FB_UNROLL
    for (int tier = 1; tier < kTiers; ++tier) {
      if (count_ % (int64_t{1} << 6 * tier) != 0) break;
      tiers_[tier] = tiers_[tier] + tiers_[tier - 1];
      tiers_[tier - 1] = F{};
    }
  }

  FB_INLINE F total() const {
    F sum = tiers_[0];
    FB_UNROLL
    for (int tier = 1; tier < kTiers; ++tier) sum = tiers_[tier] + sum;
    return sum;
  }

 private:
  static_assert(kTermsPerSum == 1 << 6, "each tier takes six bits of the count");
  static constexpr int kTiers = 6;
  F tiers_[kTiers] = {};
  int64_t count_ = 0;
};

// Calls visit(x) for each of a block's elements, in row-major order.
template <class Visit>
FB_INLINE void for_each_element(const Operands& operands, const Box& box, Visit visit) {
  const int64_t* sizes = operands.blocking.sizes;
  for (int64_t plane = 0; plane < box.sizes[0]; ++plane) {
    for (int64_t row = 0; row < box.sizes[1]; ++row) {
      const int64_t first = box.first + (plane * sizes[1] + row) * sizes[2];
      for (int64_t index = first; index < first + box.sizes[2]; ++index) {
        visit(load_float<float>(operands.input_type, operands.input, index));
      }
    }
  }
}

template <class F>
struct Candidate {
  Affine<F> stored;
  F error;
};

// Returns the stored scale and the zero point of the candidate with that factor.
template <class F>
FB_INLINE Affine<F> candidate_affine(const Scaling& scaling, const Codec& element,
                                     bool is_zero_given, Range<F> range, Affine<F> start, F global,
                                     F factor) {
  const F wanted = Lanes<F>::at_least(start.scale * factor, splat<F>(scaling.floor));
  const F scale = round_scale(scaling, Rule::kRceil, wanted);
  if (scaling.zero_point == ZeroPoint::kNone || is_zero_given) return {scale, start.zero};
  return {scale, derive_zero(element, range, full_scale(scaling, global, scale))};
}

// Errors are multiplied by this power of two, which keeps their squares within float32.
template <class F>
FB_INLINE F error_unit(const Scaling& scaling, F full_start_scale) {
  const F size = binade(full_start_scale * scaling.target);
  return two_over(clamp(size, power_of_two<F>(-126), power_of_two<F>(127)));
}

// `element` rounds in the format's own way. Work is F, or double if the element needs that.
template <class Work, class F>
FB_INLINE F squared_error(const Scaling& scaling, const Codec& element, Affine<F> affine, F unit,
                          F x) {
  const F t = add_zero_point(element, scaling.zero_point, divide(x, affine.scale), affine.zero, x);
  const F value = F(round_to_format(element, Work(t), Work(t)));
  const F difference = (apply_scale(scaling.zero_point, value, affine) - x) * unit;
  return difference * difference;
}

template <class Work, class F>
FB_INLINE Candidate<F> try_candidate(const Scaling& scaling, const Codec& element,
                                     const Operands& operands, const Box& box, Range<F> range,
                                     Affine<F> start, F global, F factor) {
  const Affine<F> stored = candidate_affine(scaling, element, operands.given_zero.is_present, range,
                                            start, global, factor);
  const Affine<F> affine{full_scale(scaling, global, stored.scale), stored.zero};
  const F unit = error_unit(scaling, full_scale(scaling, global, start.scale));
  TieredSum<F> sum;
  for_each_element(operands, box, [&](float x) FB_LAMBDA {
    sum.add(squared_error<Work>(scaling, element, affine, unit, splat<F>(x)));
  });
  return {stored, sum.total()};
}

}  // namespace fewbits::quant
