// This file turns random bits into the thresholds of stochastic rounding, which docs/formats.md
// defines.
//
// A number moves away from zero when its fraction of a step reaches a threshold that up to 32
// random bits give. The first 16 decide all but one case in 65536. So a kernel first rounds with
// FirstBits in place of the threshold, and only if that raises a Doubt does it draw the rest and
// round again, with stochastic_threshold.
#pragma once

#include "numeric/lanes.h"
#include "numeric/philox.h"

namespace fewbits::numeric {

// The threshold is 1 - (r + 1/2) / 2^count, where r is the top `count` bits of `first` followed by
// `second`. As a float it is rounded up, so that the same float fractions reach it.
template <class Real>
FB_INLINE Real stochastic_threshold(uint32_t first, uint32_t second, int count) {
  const uint32_t kept = (first << 16 | second) >> (32 - count);
  const double exact = 1 - (kept + 0.5) * power_of_two<double>(-count);
  const Real nearest = static_cast<Real>(exact);
  return bit_cast<Real>(bits_of(nearest) + (nearest < exact));
}

template <class Real>
FB_INLINE Real threshold_at(uint64_t seed, uint64_t position, int count) {
  return stochastic_threshold<Real>(random_half(seed, position, Draw::kFirst),
                                    random_half(seed, position, Draw::kSecond), count);
}

// Records whether any fraction lay less than 2^-16 under the bound that its first bits gave.
template <class F, bool kIsVector = (sizeof(F) > sizeof(ScalarOf<F>))>
class Doubt {
 public:
  // As integers, the negative numbers that are nearest to zero are the least of all.
  FB_INLINE void note(F excess) { least_ = lesser(least_, bits_of(excess)); }
  FB_INLINE bool is_raised() const {
    return Lanes<F>::any(least_ <= bits_of(-power_of_two<F>(-16)));
  }

 private:
  IntOf<F> least_ = splat_int<F>(Lanes<F>::kMagnitudeMask);
};

template <class F>
class Doubt<F, false> {
 public:
  FB_INLINE void note(F excess) { raise_if(bits_of(excess) <= bits_of(-power_of_two<F>(-16))); }
  FB_INLINE void raise_if(bool condition) { is_raised_ |= condition; }
  FB_INLINE bool is_raised() const { return is_raised_; }

 private:
  bool is_raised_ = false;
};

// Puts the first 16 random bits, which are the low ones of r, in the mantissa of a number whose
// last place is 2^-16. That takes no conversion. With a smaller `count`, they go to the middle of
// their interval.
template <class F>
FB_INLINE F lift_first_bits(IntOf<F> r, int count) {
  const int unused = 0xffff >> lesser(count, 16);
  const IntOf<F> middle = bits_of(power_of_two<F>(Lanes<F>::kMantissa - 16)) | (unused + 1) / 2;
  return bit_cast<F>((r & (0xffff - unused)) | middle);
}

template <class F>
struct FirstBits {
  F lifted;  // from lift_first_bits
  Doubt<F>* doubt;

  // These give r / 2^16, and 1 minus that. A fraction that reaches the latter moves whatever bits
  // follow.
  FB_INLINE F share() const { return lifted - anchor(); }
  FB_INLINE F bound() const { return (anchor() + splat<F>(1)) - lifted; }

 private:
  static FB_INLINE F anchor() { return power_of_two<F>(Lanes<F>::kMantissa - 16); }
};

template <class F>
FB_INLINE auto reaches(F fraction, F threshold) {
  return fraction >= threshold;
}

template <class F>
FB_INLINE auto reaches(F fraction, FirstBits<F> random) {
  random.doubt->note(fraction - random.bound());
  return fraction >= random.bound();
}

}  // namespace fewbits::numeric
