// Reads a small rectangle of an operand into one thread's registers, in any format and layout. The
// staging kernel and the GEMV are built on it.
//
// A rectangle is read as runs, which lie along K or along the rows as the operand's codes do. A run
// takes a few aligned loads where the layout allows, and otherwise one for each code.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "quant/cuda/span.cuh"

namespace fewbits::gemm {

// A run starts at `first`, which is a multiple of its length, and what lies past `end` may be
// anything. `across` is its place on the other axis.
struct Run {
  const BatchIndex& batch;
  int32_t across, first, end;
};

// Has the numbers of each element of a run. The compiler keeps one copy of those that are the same.
template <class Real, int kLength>
struct Levels {
  Real zero_points[kLength];
  float scales[kLength], biases[kLength];
};

template <class Config, bool kIsA>
class Reader {
 public:
  // All threads call one of these two, before a barrier.
  static FB_INLINE void fill_tables() {
    if constexpr (is_listed(kFormat.values)) fill(tables()[0], format().values.element);
    fill_scale_table();
  }
  static FB_INLINE void fill_scale_table() {
    if constexpr (is_listed(kFormat.scales)) fill(tables()[1], format().scales.element);
  }

  // The values are centred for an integer Real, and else dequantized. Those past `end_k` are zeros.
  template <class Real, int kRows, int kDepth>
  static FB_INLINE void read(const Problem& problem, const BatchIndex& batch, int32_t first_row,
                             int32_t end_row, int32_t first_k, int32_t end_k,
                             Real (&values)[kRows][kDepth]) {
    constexpr int kRuns = kAlongK ? kRows : kDepth, kLength = kAlongK ? kDepth : kRows;
    const Factor& x = kIsA ? problem.a : problem.b;
    const float global = x.global_scale ? *x.global_scale : 1.0f;
    FB_UNROLL
    for (int index = 0; index < kRuns; ++index) {
      const Run run = kAlongK ? Run{batch, lesser(first_row + index, end_row - 1), first_k, end_k}
                              : Run{batch, lesser(first_k + index, end_k - 1), first_row, end_row};
      Real found[kLength];
      read_run(x, run, global, found);
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) values[kAlongK ? index : i][kAlongK ? i : index] = found[i];
    }
    if (end_k - first_k >= kDepth) return;
    FB_UNROLL
    for (int index = 0; index < kRows * kDepth; ++index) {
      if (index % kDepth >= end_k - first_k) values[index / kDepth][index % kDepth] = 0;
    }
  }

  template <class Real, int kLength>
  static FB_INLINE void read_run(const Factor& x, Run run, float global, Real (&values)[kLength]) {
    uint32_t codes[kLength];
    Levels<Real, kLength> levels;
    load_codes(x.values, run, codes);
    read_levels(x, run, global, levels);
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      if constexpr (is_listed(kFormat.values)) {
        values[i] = tables()[0][codes[i]];
      } else {
        values[i] = value_of<Real>(format().values.element, codes[i]);
      }
      if constexpr (sharing(kZeroPoints) > 0) values[i] -= levels.zero_points[i];
      if constexpr (kIsFloat<Real> && sharing(kScales) > 0) values[i] *= levels.scales[i];
      if constexpr (kIsFloat<Real> && sharing(kBiases) > 0) values[i] += levels.biases[i];
    }
  }

  template <int kLength>
  static FB_INLINE void load_codes(const Matrix& matrix, Run run, uint32_t (&codes)[kLength]) {
    if constexpr (kLoadBytes == 0) {
      FB_UNROLL
      for (int i = 0; i < kLength; ++i)
        codes[i] = load_bits(matrix.data, offset(matrix, run, i), kBits);
    } else {
      constexpr int kBytes = kLength * kBits / 8;
      const uint8_t* from = matrix.data + (offset(matrix, run, 0) >> 3);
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

  // The order of the products is that of Factor::dequantized.
  template <class Real, int kLength>
  static FB_INLINE void read_levels(const Factor& x, Run run, float global,
                                    Levels<Real, kLength>& levels) {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      levels.zero_points[i] = sharing(kZeroPoints) > 0;
      levels.scales[i] = global, levels.biases[i] = 1;
    }
    multiply<kZeroPoints>(format().zero_points, x.zero_points, run, levels.zero_points);
    if constexpr (kIsFloat<Real>) {
      multiply<kUpperScales + 1>(format().upper_scales[1], x.upper_scales[1], run, levels.scales);
      multiply<kUpperScales>(format().upper_scales[0], x.upper_scales[0], run, levels.scales);
      multiply<kScales>(format().scales, x.scales, run, levels.scales);
      multiply<kBiases + 2>(format().biases[2], x.biases[2], run, levels.biases);
      multiply<kBiases + 1>(format().biases[1], x.biases[1], run, levels.biases);
      multiply<kBiases>(format().biases[0], x.biases[0], run, levels.biases);
    }
  }

 private:
  static constexpr Factor kFormat = kIsA ? formats_of<Config>().a : formats_of<Config>().b;
  static constexpr int kBits = kFormat.values.element.bits;
  static constexpr bool kAlongK = kIsA ? Config::kAlongKA : Config::kAlongKB;
  static constexpr int kLoadBytes = kIsA ? Config::kLoadBytesA : Config::kLoadBytesB;
  template <class Real>
  static constexpr bool kIsFloat = static_cast<Real>(0.5) != 0;

  enum Level { kScales, kZeroPoints, kUpperScales, kBiases = kUpperScales + kUpperLevels };

  static FB_INLINE constexpr int sharing(int level) {
    return (kIsA ? Config::kSharingA : Config::kSharingB) >> 8 * level & 0xff;
  }

  static FB_INLINE const Factor& format() { return kIsA ? kFormats<Config>.a : kFormats<Config>.b; }

  // Only a codec could decode these, and a look-up is quicker.
  static FB_INLINE constexpr bool is_listed(const Matrix& format) {
    return format.element.storage == Storage::kCodes && format.element.bits <= 8;
  }

  static FB_INLINE auto& tables() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return reinterpret_cast<typename Config::SharedMemory*>(memory)->values[!kIsA];
  }

  static FB_INLINE void fill(float* table, const Element& element) {
    for (int code = threadIdx.x; code < 1 << element.bits; code += blockDim.x)
      table[code] = value_of<float>(element, code);
  }

  static FB_INLINE int64_t offset(const Matrix& matrix, Run run, int i) {
    const int32_t along = i == 0 ? run.first : lesser(run.first + i, run.end - 1);
    return kAlongK ? matrix.offset(run.batch, run.across, along)
                   : matrix.offset(run.batch, along, run.across);
  }

  // Multiplies each element's number by its entry of a level, if the operand has that level.
  template <int kLevel, class Real, int kLength>
  static FB_INLINE void multiply(const Matrix& format, const Matrix& level, Run run,
                                 Real (&products)[kLength]) {
    constexpr int kShared = sharing(kLevel);
    if constexpr (kShared > 0) {
      FB_UNROLL
      for (int first = 0; first < kLength; first += kShared) {
        const uint32_t code = load_bits(level.data, offset(level, run, first), format.element.bits);
        Real entry;
        if constexpr (kLevel == kScales && is_listed(kFormat.scales)) {
          entry = tables()[1][code];
        } else {
          entry = value_of<Real>(format.element, code);
        }
        FB_UNROLL
        for (int i = first; i < first + kShared; ++i) products[i] *= entry;
      }
    }
  }
};

}  // namespace fewbits::gemm
