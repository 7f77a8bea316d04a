// This stage finds the ranges of blocks. It compares elements as integers, at their own width. Only
// stages.isa.cpp includes it.
#pragma once

#include "quant/cpu/batch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

enum class Side { kMagnitude, kHighest, kLowest };

template <Side kSide, class F>
FB_INLINE IntOf<F> key_of(F x) {
  if (kSide == Side::kMagnitude) return bits_of(magnitude(x));
  return kSide == Side::kHighest ? ordered_key(x) : ~ordered_key(x);
}

// Packed is Ints for float32, and Shorts for the 16-bit types.
template <Side kSide, class Packed>
struct Folding {
  static constexpr int kWide = sizeof(Packed) / sizeof(Packed{}[0]);
  static constexpr int kElementBytes = sizeof(Packed) / kWide;

  static FB_INLINE Packed load_keys(const char* x) {
    if constexpr (kElementBytes == 4) {
      return key_of<kSide>(load<Floats>(x));
    } else {
      const Shorts bits = load<Shorts>(x), ordered = bits ^ ((bits >> 15) & 0x7fff);
      return kSide == Side::kMagnitude ? bits & 0x7fff
             : kSide == Side::kHighest ? ordered
                                       : ~ordered;
    }
  }

  // Reduces a run of at least one vector to one vector. The last load may overlap the one before.
  static FB_INLINE Packed fold_run(const char* x, int length) {
    Packed keys = load_keys(x + (length - kWide) * kElementBytes);
    for (int i = 0; i < length - kWide; i += kWide)
      keys = greater(keys, load_keys(x + i * kElementBytes));
    return keys;
  }

  static FB_INLINE Packed fold_pairs(Packed a, Packed b) {
    return greater(Packed(every_other<0>(Ints(a), Ints(b))),
                   Packed(every_other<1>(Ints(a), Ints(b))));
  }

  // Reduces kRuns runs into one vector, each in adjacent words. That takes far fewer shuffles than
  // reducing each run across its lanes. One load holds kRunsPerLoad runs.
  template <int kRuns, int kRunsPerLoad>
  static FB_INLINE Packed fold_runs(const char* x, int length) {
    if constexpr (kRuns == kRunsPerLoad) {
      return fold_run(x, length * kRunsPerLoad);
    } else {
      const Packed a = fold_runs<kRuns / 2, kRunsPerLoad>(x, length);
      const Packed b =
          fold_runs<kRuns / 2, kRunsPerLoad>(x + kRuns / 2 * length * kElementBytes, length);
#if defined(__AVX2__) && !defined(__AVX512F__)
      // Shuffles across a register's two halves are slow, so only the last step has them.
      const auto fold = [](Floats first, Floats second)
                            FB_LAMBDA { return greater(Packed(first), Packed(second)); };
      const Floats u = Floats(a), v = Floats(b);
      if (kRunsPerLoad == 1 && kRuns < kLanes)
        return fold(_mm256_shuffle_ps(u, v, 0x88), _mm256_shuffle_ps(u, v, 0xdd));
      if (kRunsPerLoad == 1)
        return fold(_mm256_blend_ps(u, v, 0xf0), _mm256_permute2f128_ps(u, v, 0x21));
#endif
      return fold_pairs(a, b);
    }
  }

  // The length divides a vector, and is at least 2.
  template <int kRunsPerLoad>
  static FB_INLINE Packed fold_short_runs(const char* x, int length) {
    if constexpr (2 * kRunsPerLoad < kWide) {
      if (length < kWide / kRunsPerLoad) return fold_short_runs<2 * kRunsPerLoad>(x, length);
    }
    return fold_runs<kLanes, kRunsPerLoad>(x, kWide / kRunsPerLoad);
  }

  // Returns the float32 key of each word.
  static FB_INLINE Ints word_keys(FloatType type, Packed keys) {
    if constexpr (kElementBytes == 4) {
      return keys;
    } else {
      Ints key = greater(Ints(keys) >> 16, (Ints(keys) << 16) >> 16);
      if (kSide == Side::kLowest) key = ~key;
      const Ints pattern =
          kSide == Side::kMagnitude ? key : (key ^ ((key >> 15) & 0x7fff)) & 0xffff;
      return key_of<kSide>(type == FloatType::kBfloat16 ? from_bfloat16<Floats>(pattern)
                                                        : widen_float16(to_halves(pattern)));
    }
  }

  static void measure(Values values, int length, int runs, int32_t* keys) {
    const char* x = static_cast<const char*>(values.data);
    const int64_t run_bytes = int64_t{length} * kElementBytes;
    int run = 0;
    const bool is_in_vectors = length >= kWide || (length & (length - 1)) == 0;
    for (; is_in_vectors && run + kLanes <= runs; run += kLanes) {
      const char* first = x + run * run_bytes;
      const Ints found =
          length == 1 ? key_of<kSide>(load_vector(values, run))
                      : word_keys(values.type,
                                  length < kWide        ? fold_short_runs<2>(first, length)
                                  : length == kWide     ? fold_runs<kLanes, 1>(first, kWide)
                                  : length == 2 * kWide ? fold_runs<kLanes, 1>(first, 2 * kWide)
                                                        : fold_runs<kLanes, 1>(first, length));
      store(keys + run, greater(load<Ints>(keys + run), found));
    }
    for (; run < runs && length >= kWide; ++run) {
      Packed found = fold_run(x + run * run_bytes, length);
      FB_UNROLL
      for (int words = kLanes; words > 1; words /= 2) found = fold_pairs(found, found);
      keys[run] = greater<int32_t>(keys[run], word_keys(values.type, found)[0]);
    }
    for (; run < runs; ++run) {
      for (int i = run * length; i < (run + 1) * length; ++i) {
        keys[run] = greater(keys[run], key_of<kSide>(load_float<float>(values.type, x, i)));
      }
    }
  }
};

template <Side kSide>
static void measure_side(Values x, int length, int runs, int32_t* keys) {
  if (x.type == FloatType::kFloat32) return Folding<kSide, Ints>::measure(x, length, runs, keys);
  Folding<kSide, Shorts>::measure(x, length, runs, keys);
}

static void measure_runs(Values x, int length, int runs, Keys keys) {
  if (!keys.lowest) return measure_side<Side::kMagnitude>(x, length, runs, keys.highest);
  measure_side<Side::kHighest>(x, length, runs, keys.highest);
  measure_side<Side::kLowest>(x, length, runs, keys.lowest);
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
