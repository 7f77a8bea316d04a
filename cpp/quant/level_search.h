// The search of nested levels has two steps. Before the levels are chosen, least squares refines
// each block's ideal scale and bias. After that, the block tries the stored codes around its own.
// Each lane takes one candidate, so a block's elements are summed in the same order on every back
// end.
#pragma once

#include "quant/levels.h"
#include "quant/search.h"

namespace fewbits::quant {

// Lanes move to and from arrays of candidates through these two.
template <class Lanes, class Entry>
FB_INLINE Lanes lanes_from(const Entry* entries) {
  struct Some {
    Entry at[sizeof(Lanes) / sizeof(Entry)];
  } some;
  FB_UNROLL
  for (unsigned i = 0; i < sizeof(Lanes) / sizeof(Entry); ++i) some.at[i] = entries[i];
  return bit_cast<Lanes>(some);
}

template <class Entry, class Lanes>
FB_INLINE Entry lane_of(Lanes lanes, int lane) {
  struct Some {
    Entry at[sizeof(Lanes) / sizeof(Entry)];
  };
  return bit_cast<Some>(lanes).at[lane];
}

// A power of two near the size of a block keeps the squares within float32.
FB_INLINE float unit_for(float size) {
  return two_over(clamp(binade(size), power_of_two<float>(-126), power_of_two<float>(126)));
}

// These are sums over a block, of each element's value v and its error e.
template <class F>
struct Moments {
  F v, vv, e, ve, ee;

  FB_INLINE Moments operator+(const Moments& other) const {
    return {v + other.v, vv + other.vv, e + other.e, ve + other.ve, ee + other.ee};
  }
};

template <class F>
struct Trial {
  F scale, bias, error;
};

// Rounds the block under this scale and bias, and moves both to where those codes fit it best.
template <class F>
FB_INLINE Trial<F> refit(const Nesting& nesting, const Codec& element, const Operands& operands,
                         const Box& box, float unit, F scale, F bias, F zero) {
  const F inverse = reciprocal(scale);
  TieredSum<Moments<F>> sums;
  for_each_element(operands, box, [&](float x) FB_LAMBDA {
    const F shifted = splat<F>(x * unit) - bias, t = shifted * inverse + zero;
    const F v = round_to_format(element, t, t) - zero, e = shifted - v * scale;
    sums.add({v, v * v, e, v * e, e * e});
  });
  const Moments<F> m = sums.total();
  F by_scale = divide(m.ve, m.vv), by_bias = splat<F>(0);
  if (nesting.bias_count > 0) {
    const float count = static_cast<float>(count_of(box));
    const F spread = m.vv * count - m.v * m.v;
    const F slope = (m.ve * count - m.v * m.e) / spread, shift = (m.e - m.v * slope) / count;
    auto is_allowed = spread > splat<F>(0);
    if (nesting.includes_zero) is_allowed = is_allowed & (bias + shift <= splat<F>(0));
    by_scale = is_allowed ? slope : by_scale, by_bias = is_allowed ? shift : by_bias;
  }
  return {scale + by_scale, bias + by_bias, m.ee - (by_scale * m.ve + by_bias * m.e)};
}

// `range` must be finite. The first 16 candidates have a positive scale, or start at the block's
// low end. The others have a negative one, or end at its high end.
template <class F>
FB_INLINE Ideal<float> search_ideal(const Nesting& nesting, const Codec& element,
                                    const Operands& operands, int64_t block, Range<float> range,
                                    Ideal<float> start) {
  constexpr int kWide = sizeof(F) / sizeof(float);
  const Box box = box_of(operands.blocking, block);
  const float unit = unit_for(greater(magnitude(range.lowest), magnitude(range.highest)));
  range = widened(nesting, range);
  const float low = range.lowest * unit, high = range.highest * unit;
  const float* inverse_ends = nesting.inverse_ends;
  Trial<float> best{0, 0, infinity<float>()};
  for (int first = 0; first < nesting.tries; first += kWide) {
    const bool is_second = first >= kMoves;
    float fitting = (high - low) / nesting.scales[0].target;
    if (!nesting.has_offsets()) {
      fitting = is_second ? -greater(-high * inverse_ends[0], -low * inverse_ends[1])
                          : greater(low * inverse_ends[0], high * inverse_ends[1]);
    }
    const F scale = lanes_from<F>(nesting.factors + first % kMoves) * fitting;
    F bias = splat<F>(0), zero = splat<F>(0);
    if (nesting.bias_count > 0) {
      bias =
          is_second ? high - scale * float(element.highest) : low - scale * float(element.lowest);
      if (nesting.includes_zero) bias = Lanes<F>::at_most(bias, splat<F>(0));
    }
    if (nesting.has_zero_point)
      zero = derive_zero<F>(element, {splat<F>(low), splat<F>(high)}, scale);
    const Trial<F> tried = refit(nesting, element, operands, box, unit, scale, bias, zero);
    for (int lane = 0; lane < kWide; ++lane) {
      const float error = lane_of<float>(tried.error, lane);
      if (!(error < best.error)) continue;
      best = {lane_of<float>(tried.scale, lane), lane_of<float>(tried.bias, lane), error};
    }
  }
  const Ideal<float> found{best.scale * nesting.scales[0].target / unit, best.bias / unit};
  const bool is_usable = is_finite(best.error) && is_finite(found.reach) && is_finite(found.bias);
  return is_usable ? found : start;
}

struct FinestCodes {
  int32_t scale, bias;
};

// Returns a level's number for the code that lies `move` away, or NaN if that has none.
template <class F>
FB_INLINE F moved_value(const Level& level, IntOf<F>& code, IntOf<F> move) {
  code = (code + move) & static_cast<int32_t>(0xffffffffu >> (32 - level.format.bits));
  const F value = level_value<F>(level, code);
  return is_out_of_range(level.format, value) ? not_a_number<F>() : value;
}

// `above` has the products of the upper levels of scales and of biases. In a tie, the earlier
// candidate wins.
template <class F>
FB_INLINE FinestCodes search_codes(const Nesting& nesting, const Codec& element,
                                   const Operands& operands, int64_t block, Range<float> range,
                                   Ideal<float> ideal, Ideal<float> above, FinestCodes start) {
  constexpr int kWide = sizeof(F) / sizeof(float);
  const Box box = box_of(operands.blocking, block);
  const float unit = unit_for(greater(magnitude(ideal.reach), magnitude(ideal.bias)));
  int32_t second = 0;
  if (nesting.second_target != 0) {
    Level level = nesting.scales[0];
    level.target = nesting.second_target, level.reports_overflow = false;
    second =
        choose_level(nesting, level, element, false, ideal.reach, above.reach).code - start.scale;
  }
  FinestCodes best = start;
  float least = infinity<float>();
  for (int first = 0; first < nesting.moves; first += kWide) {
    IntOf<F> scale_code = splat_int<F>(start.scale), bias_code = splat_int<F>(start.bias);
    IntOf<F> move = lanes_from<IntOf<F>>(nesting.scale_moves + first);
    if (nesting.second_target != 0) move = move != 0 ? splat_int<F>(second) : move;
    const F value = moved_value<F>(nesting.scales[0], scale_code, move);
    const F scale = under(splat<F>(above.reach), value);
    F bias = splat<F>(0), zero = splat<F>(0);
    if (nesting.bias_count > 0) {
      move = lanes_from<IntOf<F>>(nesting.bias_moves + first);
      bias = under(splat<F>(above.bias), moved_value<F>(nesting.biases[0], bias_code, move));
    }
    if (nesting.has_zero_point) {
      zero = derive_zero<F>(element, {splat<F>(range.lowest), splat<F>(range.highest)}, scale);
    }
    TieredSum<F> sum;
    for_each_element(operands, box, [&](float x) FB_LAMBDA {
      const F t = divide(x - bias, scale) + zero;
      const F error = ((round_to_format(element, t, t) - zero) * scale + bias - x) * unit;
      sum.add(error * error);
    });
    const F errors = sum.total();
    for (int lane = 0; lane < kWide; ++lane) {
      if (!(lane_of<float>(errors, lane) < least)) continue;
      least = lane_of<float>(errors, lane);
      best = {lane_of<int32_t>(scale_code, lane), lane_of<int32_t>(bias_code, lane)};
    }
  }
  return best;
}

}  // namespace fewbits::quant
