// Counts what a form clips and flushes to zero, and its error, from a span and its codes' values.
#pragma once

#include "quant/cuda/convert.cuh"
#include "quant/cuda/form_arguments.h"

namespace fewbits::quant::cuda {

template <class Config>
class ThreadTally {
 public:
  // `largest` bounds the span's magnitudes.
  template <class Input>
  FB_INLINE void add(const Form& form, const Input& x, float largest, float scale,
                     const float (&values)[kFormSpan]) {
    // Under a NaN scale the codes are zeros, but the values are NaN.
    const float zero = scale * 0;
    FB_UNROLL
    for (int i = 0; i < kFormSpan; ++i) {
      const float error = values[i] * scale - x[i];
      sums_[kSignal] = fmaf(x[i], x[i], sums_[kSignal]);
      sums_[kNoise] = fmaf(error, error, sums_[kNoise]);
      if ((values[i] == zero) & (x[i] != 0)) sums_[kFlushed] += 1;
    }
    const Range<float> kept = form.unclipped;
    // The margin covers the rounding of this product and of a quotient.
    if (!(largest > scale * lesser(kept.highest, -kept.lowest) * (1 - 0x1p-20f))) return;
    keep_branch();
    float quotients[kFormSpan];
    divide_span<Config>(x, largest, scale, quotients);
    FB_UNROLL
    for (int i = 0; i < kFormSpan; ++i) {
      if ((quotients[i] > kept.highest) | (quotients[i] < kept.lowest)) sums_[kClipped] += 1;
    }
  }

  // Sums over the warp. Each step halves the entries that a lane holds, until it has one.
  FB_INLINE void share(FormTables& tables) const {
    const auto folded = [](float low, float high, int distance) {
      const bool is_high = threadIdx.x & distance;
      return (is_high ? high : low) + __shfl_xor_sync(~0u, is_high ? low : high, distance);
    };
    float sum = folded(folded(sums_[0], sums_[1], 1), folded(sums_[2], sums_[3], 1), 2);
    FB_UNROLL
    for (int distance = kCounted; distance < 32; distance *= 2) {
      sum += __shfl_xor_sync(~0u, sum, distance);
    }
    const int lane = threadIdx.x % 32;
    if (lane < kCounted) tables.tallies[Config::kSide][lane][threadIdx.x / 32] = sum;
  }

  // Adds the block's sums to the tally. A barrier must come between `share` and this.
  static FB_INLINE void report(const Forms& forms, const FormTables& tables) {
    const int entry = threadIdx.x;
    if (entry >= (blockIdx.x == 0 ? kTallyLength : kCounted)) return;
    double sum = entry == kCounted ? int64_t{forms.matrices} * forms.rows * forms.columns : 0;
    FB_UNROLL
    for (int warp = 0; warp < kFormWarps; ++warp) {
      if (entry < kCounted) sum += tables.tallies[Config::kSide][entry][warp];
    }
    double* tally = forms.of[Config::kSide].tally;
    asm volatile("red.global.add.f64 [%0], %1;" ::"l"(tally + entry), "d"(sum) : "memory");
  }

 private:
  float sums_[kCounted] = {};
};

}  // namespace fewbits::quant::cuda
