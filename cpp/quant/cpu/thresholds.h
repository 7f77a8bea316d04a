// These are a batch's thresholds for stochastic rounding, in the two kinds of numeric/stochastic.h.
// Only stages.isa.cpp includes this.
#pragma once

#include "quant/cpu/batch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

class QuickThresholds {
 public:
  static constexpr bool kAreQuick = true;

  FB_INLINE QuickThresholds(const Codec& codec, const Random& random, int i)
      : is_stochastic_(codec.rounding == Rounding::kStochastic),
        first_bits_(is_stochastic_ ? random.first_bits + i : nullptr) {}

  FB_INLINE FirstBits<Floats> operator[](int part) {
    return {is_stochastic_ ? load<Floats>(first_bits_ + part * kLanes) : Floats{}, &doubt_};
  }
  FB_INLINE bool are_in_doubt() const { return is_stochastic_ && doubt_.is_raised(); }

 private:
  bool is_stochastic_;
  const float* first_bits_;
  Doubt<Floats> doubt_;
};

class ExactThresholds {
 public:
  static constexpr bool kAreQuick = false;

  FB_INLINE ExactThresholds(const Codec& codec, const Random& random, int i) {
    uint32_t first[4] = {}, second[4] = {};
    for (int lane = 0; codec.rounding == Rounding::kStochastic && lane < kBatch; ++lane) {
      const uint64_t position = random.position + i + lane;
      if (lane == 0 || position % 8 == 0) {
        philox(random.seed, position / 8, first, Draw::kFirst);
        philox(random.seed, position / 8, second, Draw::kSecond);
      }
      const int word = position % 8 / 2, shift = position % 2 * 16;
      values_[lane] = stochastic_threshold<float>(
          first[word] >> shift & 0xffff, second[word] >> shift & 0xffff, codec.random_bits);
    }
  }

  FB_INLINE Floats operator[](int part) const { return load<Floats>(values_ + part * kLanes); }
  FB_INLINE bool are_in_doubt() const { return false; }

 private:
  float values_[kBatch] = {};
};

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
