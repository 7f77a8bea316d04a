// Compares a chunk of values with what they were rounded to.
#include "quant/cpu/tally.h"
#include "numeric/cpu/doubles.h"
#include "quant/cpu/batch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

// Gradients may be so small that their squares would vanish in float32.
class SumOfSquares {
 public:
  FB_INLINE void add(Floats x) {
    FB_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto part = load<HalfFloats>(reinterpret_cast<float*>(&x) + half * kDoubleLanes);
      const Doubles wide = __builtin_convertvector(part, Doubles);
      sums_[half] += wide * wide;
    }
  }

  FB_INLINE double total() const {
    double sum = 0;
    for (int lane = 0; lane < kDoubleLanes; ++lane) sum += sums_[0][lane] + sums_[1][lane];
    return sum;
  }

 private:
  using HalfFloats = float __attribute__((vector_size(sizeof(Floats) / 2)));
  Doubles sums_[2] = {};
};

void tally_chunk(const Factors& shared, Range<float> unclipped, Values x, const float* y, int count,
                 Sums& sums) {
  const Factors factors = shared;
  Ints lanes, clipped{}, flushed{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  SumOfSquares signal, noise;
  for (int i = 0; i < count; i += kLanes) {
    const Ints is_real = lanes < count - i;
    const Floats value = is_real ? load_vector(x, i) : Floats{};
    const Floats rounded = is_real ? load<Floats>(y + i) : Floats{};
    Floats t = value;
    if (factors.scales) t = divide(t, factor_at(factors.scales, factors.is_coarse, i));
    if (factors.zero_point != ZeroPoint::kNone) t += factor_at(factors.zeros, factors.is_coarse, i);
    clipped -= is_real & ((t < unclipped.lowest) | (t > unclipped.highest));
    flushed -= (rounded == 0) & (value != 0);
    signal.add(value);
    noise.add(rounded - value);
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    sums[kClipped] += clipped[lane], sums[kFlushed] += flushed[lane];
  }
  sums[kSignal] += signal.total(), sums[kNoise] += noise.total(), sums[kCounted] += count;
}

}  // namespace

const TallyChunk kTallyChunk = tally_chunk;

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
