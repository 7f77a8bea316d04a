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

// Calls body(end_row, end_k) for a rectangle of that size. Most lie wholly inside the operand, and
// get a copy of the code in which the compiler has dropped every test of the ends.
template <int kRows, int kDepth, class Body>
FB_INLINE void with_ends(int32_t first_row, int32_t end_row, int32_t first_k, int32_t end_k,
                         Body body) {
  if (end_row - first_row >= kRows && end_k - first_k >= kDepth) {
    body(first_row + kRows, first_k + kDepth);
  } else {
    body(end_row, end_k);
  }
}

// These are in the order of the bytes of Config::kSharingA and kSharingB.
enum Level { kScales, kZeroPoints, kUpperScales, kBiases = kUpperScales + kUpperLevels };
inline constexpr int kLevels = kBiases + kBiasLevels;

// Counts the entries that a run has in the levels before `level`.
FB_INLINE constexpr int entries_before(uint64_t sharing, int length, int level) {
  int count = 0;
  for (int each = 0; each < level; ++each) {
    if (const int shared = sharing >> 8 * each & 0xff) count += length / shared;
  }
  return count;
}

template <class Config, bool kIsA>
class Reader {
  static constexpr uint64_t kSharing = kIsA ? Config::kSharingA : Config::kSharingB;

 public:
  // Has the loads of a run's levels, which may still be under way.
  template <int kLength>
  struct LevelLoads {
    uint32_t at[greater(entries_before(kSharing, kLength, kLevels), 1)];
  };

  // All threads call this, before a barrier.
  static FB_INLINE void fill_tables() {
    if constexpr (is_listed(kFormat.values)) fill(tables()[0], format().values.element);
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
      decode_run(x, run, global, load_run<kLength>(x, run), found);
      FB_UNROLL
      for (int i = 0; i < kLength; ++i) values[kAlongK ? index : i][kAlongK ? i : index] = found[i];
    }
    FB_UNROLL
    for (int index = 0; index < kRows * kDepth; ++index) {
      if (first_k + index % kDepth >= end_k) values[index / kDepth][index % kDepth] = 0;
    }
  }

  template <int kLength>
  struct RunLoads {
    quant::cuda::Words<ceil_div(
        kLength*(kIsA ? formats_of<Config>().a : formats_of<Config>().b).values.element.bits, 8)>
        codes;
    LevelLoads<kLength> levels;
  };

  template <int kLength>
  static FB_INLINE RunLoads<kLength> load_run(const Factor& x, Run run) {
    return {load_codes<kLength>(x.values, run), load_levels<kLength>(x, run)};
  }

  template <class Real, int kLength>
  static FB_INLINE void decode_run(const Factor& x, Run run, float global,
                                   const RunLoads<kLength>& loads, Real (&values)[kLength]) {
    const auto& codes = loads.codes;
    Levels<Real, kLength> levels;
    decode_levels(x, run, global, loads.levels, levels);
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      if constexpr (is_listed(kFormat.values)) {
        values[i] = tables()[0][codes.field(i, kBits)];
      } else {
        values[i] = value_of<Real>(format().values.element, codes.field(i, kBits));
      }
      if constexpr (sharing(kZeroPoints) > 0) values[i] -= levels.zero_points[i];
      if constexpr (kIsFloat<Real> && sharing(kScales) > 0) values[i] *= levels.scales[i];
      if constexpr (kIsFloat<Real> && sharing(kBiases) > 0) values[i] += levels.biases[i];
    }
  }

 private:
  // The run must start at a whole byte.
  static FB_INLINE const uint8_t* start_of_run(const Matrix& matrix, Run run) {
    return matrix.data + (across(matrix, run) >> 3) + (along(matrix, run, 0) >> 3);
  }

  template <int kLength>
  static FB_INLINE auto load_codes(const Matrix& matrix, Run run) {
    constexpr int kBytes = ceil_div(kLength * kBits, 8);
    quant::cuda::Words<kBytes> codes;
    if constexpr (kLoadBytes == 0) {
      FB_UNROLL
      for (int i = 0; i < kLength; ++i)
        codes.insert(i, kBits, entry_in<kBits>(load_entry<kBits>(matrix, run, i), matrix, run, i));
    } else {
      const uint8_t* from = start_of_run(matrix, run);
      const int last = (lesser(run.end - run.first, kLength) * kBits - 1) / (8 * kLoadBytes);
      FB_UNROLL
      for (int index = 0; index < kBytes / kLoadBytes; ++index) {
        quant::cuda::Words<kLoadBytes> loaded;
        loaded.load(from + (index == 0 ? 0 : lesser(index, last)) * kLoadBytes);
        FB_UNROLL
        for (int word = 0; word < loaded.kCount; ++word)
          codes.insert(index * loaded.kCount + word, 8 * lesser(kLoadBytes, 4), loaded.words[word]);
      }
    }
    return codes;
  }

  template <int kLength, int kLevel = 0>
  static FB_INLINE LevelLoads<kLength> load_levels(const Factor& x, Run run,
                                                   LevelLoads<kLength> loads = {}) {
    if constexpr (sharing(kLevel) > 0) {
      constexpr int kFirst = entries_before(kSharing, kLength, kLevel);
      FB_UNROLL
      for (int i = 0; i < kLength; i += sharing(kLevel))
        loads.at[kFirst + i / sharing(kLevel)] =
            load_entry<level_of(kFormat, kLevel).element.bits>(level_of(x, kLevel), run, i);
    }
    if constexpr (kLevel + 1 < kLevels) return load_levels<kLength, kLevel + 1>(x, run, loads);
    return loads;
  }

  // The order of the products is that of Factor::dequantized.
  template <class Real, int kLength>
  static FB_INLINE void decode_levels(const Factor& x, Run run, float global,
                                      const LevelLoads<kLength>& loads,
                                      Levels<Real, kLength>& levels) {
    FB_UNROLL
    for (int i = 0; i < kLength; ++i) {
      levels.zero_points[i] = sharing(kZeroPoints) > 0;
      levels.scales[i] = global, levels.biases[i] = 1;
    }
    multiply<kZeroPoints>(x, run, loads, levels.zero_points);
    if constexpr (kIsFloat<Real>) {
      multiply<kUpperScales + 1>(x, run, loads, levels.scales);
      multiply<kUpperScales>(x, run, loads, levels.scales);
      multiply<kScales>(x, run, loads, levels.scales);
      multiply<kBiases + 2>(x, run, loads, levels.biases);
      multiply<kBiases + 1>(x, run, loads, levels.biases);
      multiply<kBiases>(x, run, loads, levels.biases);
    }
  }

  static constexpr Factor kFormat = kIsA ? formats_of<Config>().a : formats_of<Config>().b;
  static constexpr int kBits = kFormat.values.element.bits;
  static constexpr bool kAlongK = kIsA ? Config::kAlongKA : Config::kAlongKB;
  static constexpr int kLoadBytes = kIsA ? Config::kLoadBytesA : Config::kLoadBytesB;
  template <class Real>
  static constexpr bool kIsFloat = static_cast<Real>(0.5) != 0;

  static FB_INLINE constexpr int sharing(int level) { return kSharing >> 8 * level & 0xff; }

  static FB_INLINE constexpr const Matrix& level_of(const Factor& x, int level) {
    if (level >= kBiases) return x.biases[level - kBiases];
    if (level >= kUpperScales) return x.upper_scales[level - kUpperScales];
    return level == kScales ? x.scales : x.zero_points;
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

  // An offset in bits has these two parts. A loop keeps the first, and runs share the second.
  static FB_INLINE int64_t across(const Matrix& matrix, Run run) {
    return matrix.offset(run.batch, kAlongK ? run.across : 0, kAlongK ? 0 : run.across);
  }
  static FB_INLINE uint64_t along(const Matrix& matrix, Run run, int i) {
    const uint32_t index = i == 0 ? run.first : lesser(run.first + i, run.end - 1);
    const Axis& axis = kAlongK ? matrix.column : matrix.row;
    return uint64_t{index / axis.run} * axis.stride + uint64_t{index % axis.run} * axis.step;
  }

  template <int kWidth>
  static FB_INLINE uint32_t load_entry(const Matrix& matrix, Run run, int i) {
    const int64_t outer = across(matrix, run);
    const uint64_t inner = along(matrix, run, i);
    const uint8_t* from = matrix.data + (outer >> 3) + (inner >> 3);
    if constexpr (kWidth % 8 == 0) return load_bits(from, 0, kWidth);
    const uint32_t bit = (outer & 7) + (inner & 7);
    // These widths never straddle two bytes, so the load is of one whole byte.
    if constexpr (8 % kWidth == 0) return from[bit / 8];
    return load_bits(from, bit, kWidth);
  }

  template <int kWidth>
  static FB_INLINE uint32_t entry_in(uint32_t loaded, const Matrix& matrix, Run run, int i) {
    if constexpr (kWidth >= 8 || 8 % kWidth != 0) return loaded;
    return loaded >> (across(matrix, run) + along(matrix, run, i) & 7) & (1 << kWidth % 8) - 1;
  }

  // Multiplies each element's number by its entry of a level, if the operand has that level.
  template <int kLevel, class Real, int kLength>
  static FB_INLINE void multiply(const Factor& x, Run run, const LevelLoads<kLength>& loads,
                                 Real (&products)[kLength]) {
    constexpr int kShared = sharing(kLevel);
    if constexpr (kShared > 0) {
      constexpr int kFirst = entries_before(kSharing, kLength, kLevel);
      FB_UNROLL
      for (int first = 0; first < kLength; first += kShared) {
        constexpr int kWidth = level_of(kFormat, kLevel).element.bits;
        const uint32_t code =
            entry_in<kWidth>(loads.at[kFirst + first / kShared], level_of(x, kLevel), run, first);
        Real entry;
        if constexpr (kLevel == kScales && is_listed(kFormat.scales)) {
          entry = tables()[1][code];
        } else {
          entry = value_of<Real>(level_of(format(), kLevel).element, code);
        }
        FB_UNROLL
        for (int i = first; i < first + kShared; ++i) products[i] *= entry;
      }
    }
  }
};

}  // namespace fewbits::gemm
