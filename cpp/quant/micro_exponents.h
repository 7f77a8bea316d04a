// A micro-exponent is a level of one bit that chooses between two powers of two, as in HiF4 and
// MX6. Choosing it is a comparison, and dividing by it is exact, so both back ends have a quicker
// way for such formats than the procedure of levels.h.
#pragma once

#include "quant/levels.h"

namespace fewbits::quant {

// Within this range of top scales, no reciprocal of a product of levels overflows or loses a bit.
inline constexpr float kLeastMicroScale = 0x1p-100f, kMostMicroScale = 0x1p100f;

struct MicroExponent {
  // A block takes the higher power if its reach, over the levels above, is at least this.
  float threshold;
  float over_low, over_high;
  int32_t high_code;
};

FB_INLINE MicroExponent micro_exponent(const Level& level) {
  const Table& table = level.format.table;
  // The rule rounds down to a power of two, which must reach the table's threshold.
  const float threshold = table.float_thresholds[1];
  const float power = binade(threshold) * (threshold == binade(threshold) ? 1 : 2);
  return {power * power_of_two<float>(level.target_exponent),
          1 / table.value_of_code[table.code_of_rank[0]],
          1 / table.value_of_code[table.code_of_rank[1]], table.code_of_rank[1]};
}

// An element's code is a sign and a count of equal steps. This returns the steps in 1.
FB_INLINE float steps_in_one(const Codec& element) {
  return power_of_two<float>(element.mantissa - element.min_exponent);
}

// Returns whether every level but the top one is a micro-exponent, and the elements suit them.
FB_INLINE bool has_micro_exponents(const Nesting& nesting, const Codec& element) {
  const auto is_near_one = [](float x) { return x == binade(x) && x >= 0x1p-8f && x <= 0x1p8f; };
  const int top = nesting.scale_count - 1;
  if (top < 1 || nesting.fit != Fit::kLargest || nesting.has_global || nesting.moves) return false;
  for (const Level* level = nesting.scales; level < nesting.scales + top; ++level) {
    const Codec& format = level->format;
    if (format.kind != Kind::kTable || format.bits != 1 || level->rule != Rule::kFloor ||
        !is_near_one(format.table.value_of_code[0]) ||
        !is_near_one(format.table.value_of_code[1]) || level->target_exponent < -16 ||
        level->target_exponent > 16) {
      return false;
    }
  }
  const bool has_even_steps = element.kind == Kind::kMinifloat && element.bits <= 8 &&
                              element.bits == element.mantissa + 2 && element.has_subnormals &&
                              element.has_negative_zero && element.min_exponent >= -8 &&
                              element.min_exponent <= 8;
  // A product with a reciprocal must be what the procedure computes, or exactly its quotient.
  const bool is_hif = nesting.division == Division::kHif;
  return has_even_steps && (is_hif || nesting.scales[top].is_e8m0) &&
         element.rounding == (is_hif ? Rounding::kNearestAway : Rounding::kNearestEven);
}

}  // namespace fewbits::quant
