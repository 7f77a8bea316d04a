// This kernel chooses scales by the mse rule, for integers and floats of up to 8 bits. It makes the
// same choices as quant/search.h, but seldom computes that file's errors:
//
//   1. It estimates each candidate's error, in 3 to 5 instructions an element.
//   2. It drops each candidate whose estimate exceeds another's by more than rounding can explain.
//   3. Only if several contenders remain does it compute their exact errors.
//
// A team of kTeam threads owns a block, and each thread holds kHeld consecutive elements of it in
// registers. Those are one of TieredSum's runs, so step 3 is parallel too. The rate at which an SM
// issues instructions bounds the speed.
#pragma once

#include "quant/cuda/scales.cuh"

namespace fewbits::quant::cuda {

// This is the part of a block that one thread holds, in the block's row-major order.
template <class Config>
struct Share {
  using Index = typename Config::Index;
  static constexpr int kSpans = Config::kHeld / 8;

  const void* input;
  Tile<Index> tile;

  // A span that lies outside the block is zeros, which change no scale and have no error.
  FB_INLINE Span<Config::kInput, 8> read(int span) const {
    const uint32_t place = threadIdx.x % Config::kTeam * Config::kHeld + span * 8;
    const uint32_t row = Config::kIsOneRow ? 0 : place / uint32_t(tile.columns);
    const uint32_t column = place - row * uint32_t(tile.columns);
    Span<Config::kInput, 8> x;
    if (Config::kFillsTeam || (row < tile.rows && column < tile.columns)) {
      x.read(input, tile.first + row * tile.pitch + column, true);
    }
    return x;
  }
};

// Returns an array of the values of a thread block's threads, or of every kStride-th of them.
template <int kTeam, int kStride, class Value>
FB_INLINE const Value* gather_team(Value value) {
  __shared__ __align__(16) Value values[kTeam / kStride];
  __syncthreads();
  if (threadIdx.x % kStride == 0) values[threadIdx.x / kStride] = value;
  __syncthreads();
  return values;
}

template <int kTeam>
FB_INLINE Range<float> range_of_team(Range<float> range, bool has_lowest) {
  range = reduce_lanes(range, kTeam, has_lowest);
  if constexpr (kTeam > 32) {
    const Range<float>* of_warps = gather_team<kTeam, 32>(range);
    FB_UNROLL
    for (int warp = 0; warp < kTeam / 32; ++warp) range = merge(range, of_warps[warp]);
  }
  return range;
}

// Every thread of the team gets the same bits.
template <int kTeam>
FB_INLINE float quick_sum_of_team(float sum) {
  FB_UNROLL
  for (int distance = 1; distance < lesser(kTeam, 32); distance *= 2) {
    sum += __shfl_xor_sync(~0u, sum, distance);
  }
  if constexpr (kTeam > 32) {
    const float* of_warps = gather_team<kTeam, 32>(sum);
    sum = of_warps[0];
    FB_UNROLL
    for (int warp = 1; warp < kTeam / 32; ++warp) sum += of_warps[warp];
  }
  return sum;
}

// Adds the sums of the threads' runs as TieredSum's upper tiers do.
template <int kTeam>
FB_INLINE float tiered_sum_of_team(float of_run) {
  if constexpr (kTeam == 1) return of_run;
  float total = 0;
  if constexpr (kTeam <= 32) {
    FB_UNROLL
    for (int lane = 0; lane < kTeam; ++lane) total += __shfl_sync(~0u, of_run, lane, kTeam);
  } else {
    const float* of_runs = gather_team<kTeam, 1>(of_run);
    FB_NO_UNROLL
    for (int first = 0; first < kTeam; first += kTermsPerSum) {
      float sum = 0;
#pragma unroll 8
      for (int run = first; run < lesser(first + kTermsPerSum, kTeam); ++run) sum += of_runs[run];
      total += sum;
    }
  }
  return total;
}

// Estimates the norm of a block's errors, in a unit of its own.
//
// Quotients are made so small that the format's finest step falls among float32's subnormals, which
// a GPU handles at full speed. An integer's step is the least subnormal, so the multiplication
// itself rounds. A float's subnormals are float32's, so rounding the quotient's bits serves every
// binade.
template <class Config>
class ErrorEstimator {
 public:
  using Input = Span<Config::kInput, 8>;

  // `start_scale` is the default rule's full scale.
  FB_INLINE ErrorEstimator(const Input (&x)[Config::kHeld / 8], Range<float> range,
                           float start_scale)
      : normalizer_(two_over(binade(start_scale))) {
    const float unit = normalizer_ * power_of_two<float>(kUnitExponent);
    FB_UNROLL
    for (int i = 0; i < Config::kHeld; ++i) x_[i] = x[i / 8][i % 8] * unit;
    range_ = {(has_zero() ? range.lowest : -range.highest) * unit, range.highest * unit};

    // Within these limits nothing overflows, here or in squared_error, and what underflows is far
    // less than the slack.
    const float largest = has_zero() ? greater(range.highest, -range.lowest) : range.highest;
    const bool is_bounded = start_scale >= 0x1p-80f && start_scale <= 0x1p80f &&
                            largest <= start_scale * Config::scaling().target * 0x1p20f;
    // Let u be 2^-24 of the reach times the scale, and D be an element's distance from the grid.
    // A quotient that is off by e may round the wrong way, which adds at most 2 e to D. Without
    // zero points, the exact error is thus within [D - u, D + 3 u], and the estimate within
    // [D, D + 6 u]. With them, those are [D - u, D + 5 u] and [D, D + 4 u]. So a comparison can be
    // off by 10 u for each element, and no candidate is over twice the starting scale.
    const float per_element = 12 * 0x1p-24f * reach() * 2 * (start_scale * unit);
    slack_ = is_bounded ? per_element * sqrtf(Config::kTeam * Config::kHeld) : infinity<float>();
  }

  // A candidate whose estimate is more than this has a larger exact error than one with `estimate`.
  // The roundings of the two kinds of sum move a comparison by less than 2^-16.
  FB_INLINE float ceiling(float estimate) const { return fmaf(estimate, 1 + 0x1p-16f, slack_); }

  // Returns what the clipping of the block's ends alone adds to an estimate, or less. It only grows
  // as the scale shrinks.
  FB_INLINE float clipping(float scale) const {
    const float size = has_zero() ? (range_.highest - range_.lowest) / 2 : range_.highest;
    return fmaf(-shrunk(reach()), stretched(scale) * (has_zero() ? 0.5f : 1), size);
  }

  // The whole warp must call it.
  FB_INLINE float estimate(Affine<float> affine) const {
    const Codec element = Config::element();
    const float scale = stretched(affine.scale);
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(scale));
    const float zero = has_zero() ? affine.zero : 0;
    const float lowest = shrunk(float(element.lowest) - zero);
    const float highest = shrunk(float(element.highest) - zero);

    float sum = 0;
    const auto add_errors = [&](auto round) {
      FB_UNROLL
      for (float x : x_) {
        if (!is_integer()) x = magnitude(x);
        const float error = fmaf(round(x * inverse), scale, -x);
        sum = fmaf(error, error, sum);
      }
    };
    if (!is_integer()) {
      const int32_t step = 1 << (Lanes<float>::kMantissa - element.mantissa);
      add_errors([&](float t) {
        return bit_cast<float>(lesser(bits_of(t) + step / 2, bits_of(highest)) & -step);
      });
    } else if (__any_sync(~0u,
                          range_.lowest * inverse < lowest || range_.highest * inverse > highest)) {
      add_errors([&](float t) { return fminf(fmaxf(t, lowest), highest); });
    } else {
      add_errors([](float t) { return t; });
    }
    float norm;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(norm) : "f"(quick_sum_of_team<Config::kTeam>(sum)));
    return norm;
  }

 private:
  // This keeps a stretched scale under 2^126, so that its reciprocal is normal.
  static constexpr int kUnitExponent = -27;

  static FB_INLINE bool is_integer() { return Config::element().kind == Kind::kInteger; }
  static FB_INLINE bool has_zero() { return Config::scaling().zero_point != ZeroPoint::kNone; }

  // Bounds the magnitudes of the format's values, less any zero point.
  static FB_INLINE float reach() {
    const Codec element = Config::element();
    return has_zero() ? element.highest - element.lowest
                      : greater(element.highest, -element.lowest);
  }

  // The format's values shrink by 2 to this power, and scales stretch by as much.
  static FB_INLINE int shift() {
    return is_integer() ? 149 - Config::element().fraction : 126 + Config::element().min_exponent;
  }

  static FB_INLINE float shrunk(float value) {
    return value * static_cast<float>(power_of_two<double>(-shift()));
  }

  FB_INLINE float stretched(float scale) const {
    return scale * normalizer_ * power_of_two<float>(kUnitExponent + shift());
  }

  float normalizer_, slack_;
  Range<float> range_;
  float x_[Config::kHeld];
};

// This lists the candidates from the largest factor down, each with its bit in a set of them.
struct FallingCandidates {
  struct alignas(8) {
    float factor;
    uint32_t bit;
  } entries[kCandidates] = {};

  constexpr FallingCandidates() {
    for (int candidate = 0; candidate < kCandidates; ++candidate) {
      int rank = 0;
      for (int other = 0; other < kCandidates; ++other) {
        rank += candidate_factor(other) > candidate_factor(candidate);
      }
      entries[rank] = {candidate_factor(candidate), 1u << candidate};
    }
  }
};

__constant__ constexpr FallingCandidates kFallingCandidates;

// Returns the set of the candidates that may have the least error. Of several with one scale, it
// has only the one with the largest factor. stored_for(factor) gives a candidate.
template <class Config, class StoredFor>
FB_INLINE uint32_t find_contenders(const ErrorEstimator<Config>& estimator, float global,
                                   StoredFor stored_for) {
  const Scaling scaling = Config::scaling();
  uint32_t contenders = 0;
  float least = infinity<float>(), ceiling = infinity<float>(), previous = 0;
  // On short blocks the loop itself would be a tenth of the work. On long ones its code is large.
  constexpr int kUnrolled = Config::kHeld <= 16 ? kCandidates : 1;
#pragma unroll kUnrolled
  for (int rank = 0; rank < kCandidates; ++rank) {
    const auto [factor, bit] = kFallingCandidates.entries[rank];
    const Affine<float> stored = stored_for(factor);
    const bool is_new = stored.scale != previous;
    previous = stored.scale;
    // Finer scales seldom repeat in all of a warp's blocks at once.
    if (is_power_of_two(scaling) && !__any_sync(~0u, is_new)) continue;
    const float scale = full_scale(scaling, global, stored.scale);
    if (factor < 1 && !__any_sync(~0u, !(estimator.clipping(scale) > ceiling))) break;

    // Where the estimates have no bound, their ceilings are infinite or NaN and nothing is dropped.
    const float estimate = estimator.estimate({scale, stored.zero});
    if (estimator.ceiling(estimate) < least) contenders = 0;
    if (is_new && !(estimate > ceiling)) contenders |= bit;
    least = fminf(least, estimate);
    ceiling = estimator.ceiling(least);
  }
  return contenders;
}

// It reads the elements again, so that this rare code is short and takes no more registers.
template <class Config>
FB_INLINE float exact_error(const Share<Config>& share, Affine<float> affine, float unit) {
  float sum = 0;
  FB_NO_UNROLL
  for (int span = 0; span < share.kSpans; ++span) {
    const auto x = share.read(span);
    FB_UNROLL
    for (int i = 0; i < 8; ++i) {
      sum += squared_error<float>(Config::scaling(), Config::element(), affine, unit, x[i]);
    }
  }
  return tiered_sum_of_team<Config::kTeam>(sum);
}

template <class Config>
FB_INLINE void search_scales(const Arguments& arguments) {
  using Index = typename Config::Index;
  constexpr int kTeam = Config::kTeam, kTeams = kTeam > 32 ? 1 : kThreads / kTeam;
  static_assert(kTeam == 1 ? Config::kHeld <= kTermsPerSum : Config::kHeld == kTermsPerSum,
                "a thread's elements are one run of the exact sum");
  static_assert(!Config::kNeedsDouble, "the estimates are bounded only against float32");
  const Scaling scaling = Config::scaling();
  const Codec element = Config::element();
  const bool has_zero = scaling.zero_point != ZeroPoint::kNone;

  // Teams past the end repeat the last block, so that whole warps vote.
  const Index team = Index(blockIdx.x) * kTeams + threadIdx.x / kTeam;
  const Index block = lesser<Index>(team, arguments.blocks - 1);
  const Share<Config> share{arguments.operands.input, tile_of<Config>(arguments, block)};
  Span<Config::kInput, 8> x[share.kSpans];
  FB_UNROLL
  for (int span = 0; span < share.kSpans; ++span) x[span] = share.read(span);
  const float global = choose_global<Config>(arguments);

  Range<float> range = x[0].range(has_zero);
  FB_UNROLL
  for (int span = 1; span < share.kSpans; ++span) range = merge(range, x[span].range(has_zero));
  range = range_of_team<kTeam>(range, has_zero);
  const float start = derive_scale(scaling, element, range, global);
  const float full_start = full_scale(scaling, global, start);
  const auto stored_for = [&](float factor) {
    return candidate_affine(scaling, element, false, range, {start, 0.0f}, global, factor);
  };

  uint32_t contenders =
      find_contenders(ErrorEstimator<Config>(x, range, full_start), global, stored_for);
  // A NaN scale stays, and no candidate has any error on zeros.
  const bool is_all_zeros = range.highest == 0 && (!has_zero || range.lowest == 0);
  if (start != start || is_all_zeros) contenders = 1;

  int best = __ffs(contenders) - 1;
  if (__builtin_expect(__any_sync(~0u, contenders & (contenders - 1)), false)) {
    // The first candidate wins its ties, but a later one with the same scale may stand for it.
    contenders |= 1;
    float least = 0;
    for (bool is_first = true; __any_sync(~0u, contenders); is_first = false) {
      const int candidate = __ffs(contenders) - 1;
      const Affine<float> stored = stored_for(candidate_factor(candidate));
      const float error =
          exact_error(share, {full_scale(scaling, global, stored.scale), stored.zero},
                      error_unit(scaling, full_start));
      if (contenders && (is_first || error < least)) least = error, best = candidate;
      contenders &= contenders - 1;
    }
  }
  if (team != block || threadIdx.x % kTeam != 0) return;
  const Affine<float> winner = stored_for(candidate_factor(best));
  store_affine<Config>(arguments.operands, block,
                       start == start ? winner : Affine<float>{start, 0});
}

}  // namespace fewbits::quant::cuda
