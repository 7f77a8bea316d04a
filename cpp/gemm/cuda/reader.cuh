// Reads a small rectangle of an operand into one thread's registers, in any format and layout. The
// staging kernel and the GEMV are built on it.
//
// A rectangle is read as runs, which lie along K or along the rows as the operand's codes do. A run
// takes a few aligned loads where the layout allows, and otherwise one for each code.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "quant/cuda/span.cuh"

namespace fewbits::gemm {

template <class Config, bool kIsA>
class Reader {
 public:
  // All threads call this, before a barrier.
  static FB_INLINE void fill_table() {
    if constexpr (kHasTable) {
      for (int code = threadIdx.x; code < 1 << kBits; code += blockDim.x)
        table()[code] = value_of<float>(format().values.element, code);
    }
  }

  // The values are centred for an integer Real, and else dequantized. Those past `end_k` are zeros,
  // and those past `end_row` may be anything. The first must exist, at a multiple of the run.
  template <class Real, int kRows, int kDepth>
  static FB_INLINE void read(const Problem& problem, const BatchIndex& batch, int32_t first_row,
                             int32_t end_row, int32_t first_k, int32_t end_k,
                             Real (&values)[kRows][kDepth]) {
    constexpr int kRuns = kAlongK ? kRows : kDepth, kLength = kAlongK ? kDepth : kRows;
    FB_UNROLL
    for (int index = 0; index < kRuns; ++index) {
      const Run run = kAlongK ? Run{batch, lesser(first_row + index, end_row - 1), first_k, end_k}
                              : Run{batch, lesser(first_k + index, end_k - 1), first_row, end_row};
      Real found[kLength];
      read_run(kIsA ? problem.a : problem.b, run, found);
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) values[kAlongK ? index : i][kAlongK ? i : index] = found[i];
    }
    if (end_k - first_k >= kDepth) return;
    FB_UNROLL
    for (int index = 0; index < kRows * kDepth; ++index) {
      if (index % kDepth >= end_k - first_k) values[index / kDepth][index % kDepth] = 0;
    }
  }

 private:
  static constexpr Element kElement =
      (kIsA ? formats_of<Config>().a : formats_of<Config>().b).values.element;
  static constexpr int kBits = kElement.bits;
  static constexpr bool kHasTable = kElement.storage == Storage::kCodes && kBits <= 8;
  static constexpr bool kAlongK = kIsA ? Config::kAlongKA : Config::kAlongKB;
  static constexpr int kLoadBytes = kIsA ? Config::kLoadBytesA : Config::kLoadBytesB;
  static constexpr uint64_t kSharing = kIsA ? Config::kSharingA : Config::kSharingB;

  // These number the bytes of kSharing.
  enum Level { kScales, kZeroPoints, kUpperScales, kBiases = kUpperScales + kUpperLevels };

  struct Run {
    const BatchIndex& batch;
    int32_t across, first, end;

    FB_INLINE int64_t offset(const Matrix& matrix, int i) const {
      const int32_t along = i == 0 ? first : lesser(first + i, end - 1);
      return kAlongK ? matrix.offset(batch, across, along) : matrix.offset(batch, along, across);
    }
  };

  static FB_INLINE const Factor& format() { return kIsA ? kFormats<Config>.a : kFormats<Config>.b; }

  static FB_INLINE float* table() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return reinterpret_cast<typename Config::SharedMemory*>(memory)->values[!kIsA];
  }

  template <int kLength>
  static FB_INLINE void load_codes(const Matrix& matrix, Run run, uint32_t (&codes)[kLength]) {
    if constexpr (kLoadBytes == 0) {
      FB_UNROLL
      for (int i = 0; i < kLength; ++i)
        codes[i] = load_bits(matrix.data, run.offset(matrix, i), kBits);
    } else {
      constexpr int kBytes = kLength * kBits / 8;
      const uint8_t* from = matrix.data + (run.offset(matrix, 0) >> 3);
      const int last = (lesser(run.end - run.first, kLength) * kBits - 1) / (8 * kLoadBytes);
      quant::cuda::Words<kBytes> all;
      FB_UNROLL
      for (int index = 0; index < kBytes / kLoadBytes; ++index) {
        quant::cuda::Words<kLoadBytes> loaded;
        loaded.load(from + (index == 0 ? 0 : lesser(index, last)) * kLoadBytes);
        FB_UNROLL
        for (int word = 0; word < loaded.kCount; ++word)
          all.insert(index * loaded.kCount + word, 8 * lesser(kLoadBytes, 4), loaded.words[word]);
      }
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) codes[i] = all.field(i, kBits);
    }
  }

  // Calls apply(values[i], entry) with each element's entry of a level, if the operand has it.
  template <int kLevel, class Real, int kLength, class Apply>
  static FB_INLINE void with_level(const Matrix& format, const Matrix& level, Run run,
                                   Real (&values)[kLength], Apply apply) {
    constexpr int kShared = kSharing >> 8 * kLevel & 0xff;
    if constexpr (kShared > 0) {
      FB_UNROLL
      for (int first = 0; first < kLength; first += kShared) {
        const Element& element = format.element;
        const Real entry =
            value_of<Real>(element, load_bits(level.data, run.offset(level, first), element.bits));
        FB_UNROLL
        for (int i = first; i < first + kShared; ++i) apply(values[i], entry);
      }
    }
  }

  // The order of the products is that of Factor::dequantized.
  template <class Real, int kLength>
  static FB_INLINE void read_run(const Factor& x, Run run, Real (&values)[kLength]) {
    uint32_t codes[kLength];
    load_codes(x.values, run, codes);
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      if constexpr (kHasTable) {
        values[i] = table()[codes[i]];
      } else {
        values[i] = value_of<Real>(format().values.element, codes[i]);
      }
    }
    with_level<kZeroPoints>(format().zero_points, x.zero_points, run, values,
                            [](Real& value, Real zero) { value -= zero; });
    if constexpr (static_cast<Real>(0.5) != 0) {
      const auto times = [](float& product, float entry) { product *= entry; };
      float scales[kLength], biases[kLength];
      const float global = x.global_scale ? *x.global_scale : 1.0f;
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) scales[i] = global, biases[i] = 1;
      with_level<kUpperScales + 1>(format().upper_scales[1], x.upper_scales[1], run, scales, times);
      with_level<kUpperScales>(format().upper_scales[0], x.upper_scales[0], run, scales, times);
      with_level<kScales>(format().scales, x.scales, run, scales, times);
      with_level<kBiases + 2>(format().biases[2], x.biases[2], run, biases, times);
      with_level<kBiases + 1>(format().biases[1], x.biases[1], run, biases, times);
      with_level<kBiases>(format().biases[0], x.biases[0], run, biases, times);
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) {
        if constexpr (kSharing & 0xff) values[i] *= scales[i];
        if constexpr (kSharing >> 8 * kBiases) values[i] += biases[i];
      }
    }
  }
};

}  // namespace fewbits::gemm
