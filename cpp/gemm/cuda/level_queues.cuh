// Holds the packed entries of a column's levels in one thread's registers, between their load from
// global memory and their use by weight_scales.cuh.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "quant/cuda/span.cuh"

namespace fewbits::gemm {

// Holds one column's scales or zero points for the next Config::kScalesAtOnce steps, as a stream of
// bits in registers. An entry serves kSpan of K, and one load takes kUnit entries. The matrix has
// one for each kRun of K, so neighbours may be the same.
//
// Its three phases are apart, so that a loop can aim once, and need not wait for what it loads.
template <class Config, int kBits, int kUnit, int kSpan = Config::kScaleSpan, int kRun = kSpan>
class EntryQueue {
 public:
  FB_INLINE void aim(const Matrix& matrix, const BatchIndex& batch, int32_t n) {
    const uint64_t bit = matrix.offset(batch, n, 0);
    row_ = bit / kAlignment * (kAlignment / 8);
    row_bit_ = kIsAligned ? 0 : bit % kAlignment;
    ptx::hold(row_);
  }

  // What lies past the end of K repeats the last unit.
  FB_INLINE void load(const Matrix& matrix, uint32_t first_k, uint32_t end_k) {
    constexpr int kUnitK = kUnit * kSpan;
    FB_UNROLL
    for (int unit = 0; unit < kUnits; unit += kRepeats) {
      const uint32_t k = lesser(first_k + unit * kUnitK, (end_k - 1) / kUnitK * kUnitK);
      const Axis& axis = matrix.column;
      const uint64_t bit =
          row_bit_ + uint64_t{k / axis.run} * axis.stride + uint64_t{k % axis.run} * axis.step;
      const uint8_t* from = matrix.data + row_ + bit / kAlignment * (kAlignment / 8);
      const uint32_t skipped = skipped_[unit] = kIsAligned ? 0 : bit % kAlignment;
      FB_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const bool is_needed = i * kLoadBits < kUnitBits || i * kLoadBits < skipped + kUnitBits;
        loaded_[unit][i] = {};
        if (is_needed) loaded_[unit][i].load(from + i * kLoadBits / 8);
      }
    }
  }

  FB_INLINE void unpack() {
    FB_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const int source = unit / kRepeats * kRepeats;
      const int word = unit * kUnitBits / 32, up = unit * kUnitBits % 32;
      if constexpr (kUnitBits >= 32) {
        FB_UNROLL
        for (int i = 0; i < kUnitBits / 32; ++i)
          words_[word + i] = loaded_[source][i * 32 / kLoadBits].words[i % (kLoadBits / 32)];
      } else {
        uint64_t window = 0;
        FB_UNROLL
        for (int i = 0; i < kLoads; ++i)
          window |= uint64_t{loaded_[source][i].words[0]} << i * kLoadBits;
        const uint64_t bits =
            kIsAligned ? window : window >> skipped_[source] & (1u << kUnitBits) - 1;
        words_[word] = (up ? words_[word] : 0) | static_cast<uint32_t>(bits << up);
        if (up + kUnitBits > 32) words_[word + 1] = bits << up >> 32;
      }
    }
  }

  FB_INLINE uint32_t at(int index) const { return from(index * kBits) & (~0u >> (32 - kBits)); }

  // Registers cannot be indexed at run time, so the next step's entries move to the front.
  FB_INLINE void pop() {
    FB_UNROLL
    for (int word = 0; word < kWords; ++word) words_[word] = from(32 * word + kInStep * kBits);
  }

 private:
  static constexpr int kInStep = Config::kTileK / kSpan;
  static constexpr int kWords = ceil_div(Config::kScalesAtOnce * kInStep * kBits, 32);
  static constexpr int kUnitBits = kUnit * kBits;
  static constexpr int kRepeats =
      (kRun > kSpan && (Config::kScalesAtOnce * Config::kTileK) % kRun == 0) ? kRun / kSpan : 1;

  static constexpr int kUnits = Config::kScalesAtOnce * kInStep / kUnit;
  // A unit of an odd width starts at any bit, and may take one load more than it fills.
  static constexpr bool kIsOdd = kUnitBits & (kUnitBits - 1);
  static constexpr bool kIsAligned = kUnitBits >= 32 || (!kIsOdd && kUnitBits >= 8);
  static constexpr int kLoadBits = !kIsOdd      ? greater(kUnitBits, 8)
                                   : kIsAligned ? 32
                                                : Config::kLevelAlignment;
  static constexpr int kAlignment = kIsAligned ? 8 : kLoadBits;
  static constexpr int kLoads =
      ceil_div(kUnitBits + (kIsOdd && !kIsAligned ? kLoadBits - 1 : 0), kLoadBits);

  FB_INLINE uint32_t from(int bit) const {
    const auto word = [&](int index) { return words_[lesser(index, kWords - 1)]; };
    return (uint64_t{word(bit / 32 + 1)} << 32 | word(bit / 32)) >> bit % 32;
  }

  uint64_t row_;  // This counts bytes.
  uint32_t row_bit_, skipped_[kUnits];
  quant::cuda::Words<kLoadBits / 8> loaded_[kUnits][kLoads];
  uint32_t words_[kWords];
};

template <bool kIsBias, int kLevel>
FB_INLINE constexpr const Matrix& level_of(const Factor& b) {
  if constexpr (kIsBias) {
    return b.biases[kLevel];
  } else if constexpr (kLevel == 0) {
    return b.scales;
  } else {
    return b.upper_scales[kLevel - 1];
  }
}

// Has a queue for each of kCount levels of B's scales or biases, from kLevel up.
template <class Config, bool kIsBias, int kLevel, int kCount, bool kIsFirst = true>
class LevelQueues {
 public:
  // Calls visit(queue, matrix) for each.
  template <class Visit>
  FB_INLINE void for_each(const Factor& b, Visit visit) {
    visit(own_, level_of<kIsBias, kLevel>(b));
    above_.for_each(b, visit);
  }

  FB_INLINE uint32_t code(int block) const { return own_.at(block * Config::kScaleSpan / kSpan); }
  FB_INLINE float product_above(int block, float top) const { return above_.product(block, top); }
  FB_INLINE float product(int block, float top) const {
    const Element& element = level_of<kIsBias, kLevel>(kFormats<Config>.b).element;
    return product_above(block, top) * value_of<float>(element, code(block));
  }

 private:
  static constexpr Matrix kFormat = level_of<kIsBias, kLevel>(formats_of<Config>().b);
  // An upper level that is constant along K has a run of 1, and is read once in each step.
  static constexpr int kRun = kFormat.column.run == 1 ? Config::kTileK : kFormat.column.run;
  static constexpr int kSpan = kIsFirst ? Config::kScaleSpan : lesser(kRun & -kRun, Config::kTileK);
  static constexpr int kUnit = !kIsFirst ? 1 : kIsBias ? Config::kBiasUnit : Config::kScaleUnit;

  EntryQueue<Config, kFormat.element.bits, kUnit, kSpan, kRun> own_ = {};
  LevelQueues<Config, kIsBias, kLevel + 1, kCount - 1, false> above_;
};

template <class Config, bool kIsBias, int kLevel, bool kIsFirst>
class LevelQueues<Config, kIsBias, kLevel, 0, kIsFirst> {
 public:
  template <class Visit>
  FB_INLINE void for_each(const Factor&, Visit) {}
  FB_INLINE float product(int, float top) const { return top; }
};

}  // namespace fewbits::gemm
