// The mse rule compares a block's squared error under each of a fixed list of scales. Each lane
// tries one candidate, so the block's elements are summed in the same order on every back end.
#pragma once

#include "quant/operands.h"

namespace fewbits::quant {

inline constexpr int kCandidates = 16;

// Returns the factor by which a candidate multiplies the default rule's scale.
FB_INLINE float candidate_factor(int candidate) {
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
    if (__builtin_expect(++count_ % 64 != 0, true)) return;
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

// `element` rounds in the format's own way. Work is F, or double if the element needs that.
template <class Work, class F>
FB_INLINE Candidate<F> try_candidate(const Scaling& scaling, const Codec& element,
                                     const Operands& operands, const Box& box, Range<F> range,
                                     Affine<F> start, F global, F factor) {
  const F wanted = Lanes<F>::at_least(start.scale * factor, splat<F>(scaling.floor));
  Affine<F> stored{round_scale(scaling, Rule::kRceil, wanted), start.zero};
  if (scaling.zero_point != ZeroPoint::kNone && !operands.given_zero.is_present) {
    stored.zero = derive_zero(element, range, full_scale(scaling, global, stored.scale));
  }
  const Affine<F> affine{full_scale(scaling, global, stored.scale), stored.zero};
  // A power of two near the size of the block keeps the squares within float32.
  const F size = binade(full_scale(scaling, global, start.scale) * scaling.target);
  const F unit = two_over(clamp(size, power_of_two<F>(-126), power_of_two<F>(127)));

  TieredSum<F> sum;
  for_each_element(operands, box, [&](float input) FB_LAMBDA {
    const F x = splat<F>(input);
    const F t =
        add_zero_point(element, scaling.zero_point, divide(x, affine.scale), affine.zero, x);
    const F value = F(round_to_format(element, Work(t), Work(t)));
    const F difference = (apply_scale(scaling.zero_point, value, affine) - x) * unit;
    sum.add(difference * difference);
  });
  return {stored, sum.total()};
}

}  // namespace fewbits::quant
