// What a tensor-core kernel needs beside the products: the scales, bias and zero points of a tile's
// lines, and the scales that change along K. A line is a row of A, or a row of B as (N, K).
//
// A warp's sums are fragments of 16 rows by some columns. Lane l holds, in sums 4j to 4j + 3,
//
//   (l / 4, c)  (l / 4, c + 1)  (l / 4 + 8, c)  (l / 4 + 8, c + 1)     with c = 8j + 2 (l % 4).
//
// Rows are A's lines and columns B's, or with Config::kSwapped the other way round.
#pragma once

#include "gemm/cuda/requantize.cuh"

namespace fewbits::gemm {

// A place in a tile, as lines of A and of B.
struct Lines {
  int m, n;
};

// Where sum `index` of this lane lies, in a fragment that starts at that row and column.
template <class Config>
FB_INLINE Lines lines_of(int first_row, int first_column, int index) {
  const int row = first_row + ptx::lane_index() / 4 + index / 2 % 2 * 8;
  const int column = first_column + ptx::lane_index() % 4 * 2 + index / 4 * 8 + index % 2;
  return Config::kSwapped ? Lines{column, row} : Lines{row, column};
}

// Lines past the end take the last line's terms, and their results are never stored.
FB_INLINE int32_t line_of_a(const Work& work, int line) {
  return lesser(work.first_m + line, work.end_m - 1);
}

FB_INLINE int32_t line_of_b(const Problem& problem, const Work& work, int line) {
  return lesser(work.first_n + line, problem.n - 1);
}

// Calls body(turn, index) for this thread's share of [0, kCount).
template <int kCount, int kThreads, class Body>
FB_INLINE void share_out(int thread, Body body) {
  FB_UNROLL
  for (int turn = 0; turn < ceil_div(kCount, kThreads); ++turn) {
    const int index = turn * kThreads + thread;
    if (kCount % kThreads == 0 || index < kCount) body(turn, index);
  }
}

// An array that a kernel may not need, and that then takes next to no memory.
template <bool kNeeded, class T, int kCount>
struct alignas(8) ArrayIf {
  T at[kNeeded ? kCount : 1];

  // All the loads go out before the first store.
  template <int kThreads, class Source>
  FB_INLINE void fill(int thread, Source value_at) {
    if constexpr (kNeeded) {
      T values[ceil_div(kCount, kThreads)];
      share_out<kCount, kThreads>(thread, [&](int turn, int i) { values[turn] = value_at(i); });
      share_out<kCount, kThreads>(thread, [&](int turn, int i) { at[i] = values[turn]; });
    }
  }
};

// In shared memory, for one tile.
template <class Config>
struct Terms {
  static constexpr int kM = Config::kTileM, kN = Config::kTileN;
  static constexpr bool kZeroA = Config::kZeroPointsA, kZeroB = Config::kZeroPointsB;

  // These take divisions, which would hold up every consumer of a short tile.
  Requantizer<Config> requantizer;
  Lines origin;
  ArrayIf<Config::kFactorsA, float, kM> a_factors;
  ArrayIf<Config::kFactorsB, float, kN> b_factors;  // with kFoldedFactors, times A's only one
  ArrayIf<Config::kBias, float, kN> biases;
  ArrayIf<kZeroA, int32_t, kM> a_zero_points;
  ArrayIf<kZeroB, int32_t, kN> b_zero_points;
  // The codes of each line, added up over the slice. LineSums fills them in.
  ArrayIf<kZeroB, int32_t, kM> a_sums;
  ArrayIf<kZeroA, int32_t, kN> b_sums;

  template <int kThreads>
  FB_INLINE void load(const Problem& problem, const Work& work, int thread) {
    const auto m = [&](int line) { return line_of_a(work, line); };
    const auto n = [&](int line) { return line_of_b(problem, work, line); };
    const BatchIndex& batch = work.batch;
    const float alpha = problem.alpha.real;
    if (thread == 0) origin = {work.first_m, work.first_n};
    if (thread == 0 && Config::kQuickCodes != QuickCodes::kOther) requantizer.set(problem, work);
    const auto a_factor = [&](int i) {
      return alpha * scale_as(kFormats<Config>.a, problem.a, batch, m(i), 0);
    };
    a_factors.template fill<kThreads>(thread, a_factor);
    const float shared_factor = Config::kFoldedFactors ? a_factor(0) : 1.0f;
    b_factors.template fill<kThreads>(thread, [&](int i) {
      return shared_factor * scale_as(kFormats<Config>.b, problem.b, batch, n(i), 0);
    });
    biases.template fill<kThreads>(thread, [&](int i) {
      return load_as(kFormats<Config>.bias, 0.0f, problem.bias, batch, 0, n(i));
    });
    a_zero_points.template fill<kThreads>(thread, [&](int i) {
      return load_as(kFormats<Config>.a.zero_points, 0, problem.a.zero_points, batch, m(i), 0);
    });
    b_zero_points.template fill<kThreads>(thread, [&](int i) {
      return load_as(kFormats<Config>.b.zero_points, 0, problem.b.zero_points, batch, n(i), 0);
    });
  }

  FB_INLINE Work placed(Work work) const {
    work.first_m = origin.m, work.first_n = origin.n;
    return work;
  }

  FB_INLINE float a_factor(const Problem& problem, int line) const {
    if constexpr (Config::kFoldedFactors) return 1.0f;
    return Config::kFactorsA ? a_factors.at[line] : static_cast<float>(problem.alpha.real);
  }
  FB_INLINE float b_factor(int line) const { return Config::kFactorsB ? b_factors.at[line] : 1.0f; }
  FB_INLINE float bias(int line) const { return Config::kBias ? biases.at[line] : 0.0f; }

  // From the sum of a b to that of (a - za) (b - zb). Steps on the way may wrap; the result fits.
  template <class Sum, int kCount>
  FB_INLINE void centre(const Problem& problem, const Work& work, int first_row, int first_column,
                        Sum (&sums)[kCount]) const {
    if constexpr (kZeroA || kZeroB) {
      const uint32_t depth =
          lesser(work.end_step * Config::kTileK, problem.k) - work.first_step * Config::kTileK;
      FB_UNROLL
      for (int index = 0; index < kCount; ++index) {
        const Lines at = lines_of<Config>(first_row, first_column, index);
        const uint32_t b_zero = kZeroB ? b_zero_points.at[at.n] : 0;
        if constexpr (kZeroB) ptx::add_product(sums[index], -b_zero, a_sums.at[at.m]);
        if constexpr (kZeroA) {
          ptx::add_product(sums[index], a_zero_points.at[at.m], depth * b_zero - b_sums.at[at.n]);
        }
      }
    }
  }
};

// Adds up each line's 8-bit codes as its stages pass through shared memory. A zero point thus needs
// no pass over the operand beforehand, and no sums kept that could go stale.
template <class Config, int kThreads>
class LineSums {
 public:
  FB_INLINE void add(const uint8_t* a_tile, const uint8_t* b_tile, int thread) {
    if constexpr (Config::kZeroPointsB) add<Config::kTileM, Config::kSignedA>(a_tile, thread, a_);
    if constexpr (Config::kZeroPointsA) add<Config::kTileN, Config::kSignedB>(b_tile, thread, b_);
  }

  FB_INLINE void store(Terms<Config>& terms, int thread) const {
    share_out<Config::kZeroPointsB * Config::kTileM, kThreads>(
        thread, [&](int turn, int line) { terms.a_sums.at[line] = a_[turn]; });
    share_out<Config::kZeroPointsA * Config::kTileN, kThreads>(
        thread, [&](int turn, int line) { terms.b_sums.at[line] = b_[turn]; });
  }

 private:
  template <int kLines, bool kSigned>
  static FB_INLINE void add(const uint8_t* tile, int thread, int32_t* sums) {
    constexpr int kPieces = Config::kTileK / 16;
    share_out<kLines, kThreads>(thread, [&](int turn, int line) {
      // Two chains, since each step waits for the one before.
      int32_t halves[2] = {sums[turn], 0};
      FB_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        // The order within a line is free, so lanes start on different banks.
        const int turned = piece ^ (line * kPieces / 8 % kPieces);
        const uint4 codes = reinterpret_cast<const uint4*>(tile)[line * kPieces + turned];
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
        for (int i = 0; i < 4; ++i) {
          int32_t& sum = halves[i % 2];
          sum = kSigned ? __dp4a(static_cast<int32_t>(words[i]), 0x01010101, sum)
                        : __dp4a(words[i], 0x01010101u, static_cast<uint32_t>(sum));
        }
      }
      sums[turn] = halves[0] + halves[1];
    });
  }

  int32_t a_[ceil_div(Config::kTileM, kThreads)] = {};
  int32_t b_[ceil_div(Config::kTileN, kThreads)] = {};
};

template <class Config, int kThreads>
class ScaleCarrier;

// In shared memory, for one stage: the scales of operands whose blocks end along K. An entry serves
// kScaleLinesA or kScaleLinesB neighbouring lines; that is 0 for an operand without such scales.
template <class Config>
struct StageScales {
  static constexpr int kLinesA = Config::kScaleLinesA, kLinesB = Config::kScaleLinesB;
  static constexpr int kCountA = kLinesA ? Config::kTileM / greater(kLinesA, 1) : 0;
  static constexpr int kCountB = kLinesB ? Config::kTileN / greater(kLinesB, 1) : 0;
  static constexpr bool kAny = kCountA + kCountB > 0;

  template <int kThreads>
  using Carrier = ScaleCarrier<Config, kThreads>;

  template <int kThreads>
  static FB_INLINE void prefetch(const Problem&, const Work&, int) {}

  ArrayIf<kLinesA != 0, float, kCountA> a;
  ArrayIf<kLinesB != 0, float, kCountB> b;

  // The scales of one lane's sums in a fragment of kWidth columns, in registers. The compiler keeps
  // one copy of those that are the same.
  template <int kWidth>
  struct OfFragment {
    float rows[2], columns[kWidth / 4];

    // Adds one stage's sums, scaled, to the float32 totals. Tensor cores keep only about 14 bits of
    // an fp8 sum, so this is worth doing even with no scales.
    template <class Sum>
    FB_INLINE void promote(const Sum (&sums)[kWidth / 2], float* totals) const {
      FB_UNROLL
      for (int index = 0; index < kWidth / 2; ++index) {
        const float scale = rows[index / 2 % 2] * columns[index / 4 * 2 + index % 2];
        const float sum = static_cast<float>(sums[index]);
        totals[index] = kAny ? fma(sum, scale, totals[index]) : totals[index] + sum;
      }
    }
  };

  // `first_row` is a multiple of 16, and `first_column` of 8.
  template <int kWidth>
  FB_INLINE OfFragment<kWidth> read(uint32_t first_row, uint32_t first_column) const {
    const auto scale = [&](bool of_a, uint32_t eight, uint32_t within) {
      const uint32_t lines = of_a ? kLinesA : kLinesB;
      return lines == 0 ? 1.0f : (of_a ? a.at : b.at)[(lines < 8 ? eight + within : eight) / lines];
    };
    const uint32_t lane = ptx::lane_index();
    OfFragment<kWidth> scales;
    for (int half = 0; half < 2; ++half) {
      scales.rows[half] = scale(!Config::kSwapped, first_row + 8 * half, lane / 4);
    }
    FB_UNROLL
    for (int index = 0; index < kWidth / 4; ++index) {
      scales.columns[index] =
          scale(Config::kSwapped, first_column + index / 2 * 8, lane % 4 * 2 + index % 2);
    }
    return scales;
  }
};

// Takes a thread's share of the StageScales from memory, by way of its registers, so that the loads
// are under way before the stage is free. A gather costs as much shared-memory time as a line of
// codes does, so with Config::kScalesAtOnce = 4 one load of 16 bytes serves four steps.
template <class Config, int kThreads>
class ScaleCarrier {
 public:
  FB_INLINE void fetch(const Problem& problem, const Work& work, int32_t step, int thread) {
    if (step % kAtOnce != 0 && step != work.first_step) return;
    const int32_t k = (step - step % kAtOnce) * Config::kTileK;
    share_out<Scales::kCountA, kThreads>(thread, [&](int turn, int i) {
      a_[turn] = load(kFormats<Config>.a, problem.a, work, line_of_a(work, i * Scales::kLinesA), k);
    });
    share_out<Scales::kCountB, kThreads>(thread, [&](int turn, int i) {
      const int32_t line = line_of_b(problem, work, i * Scales::kLinesB);
      b_[turn] = load(kFormats<Config>.b, problem.b, work, line, k);
    });
  }

  FB_INLINE void store(StageScales<Config>& scales, int32_t step, int thread) const {
    const int index = step % kAtOnce;
    const auto pick = [&](float4 four) {
      return index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
    };
    share_out<Scales::kCountA, kThreads>(thread,
                                         [&](int turn, int i) { scales.a.at[i] = pick(a_[turn]); });
    share_out<Scales::kCountB, kThreads>(thread,
                                         [&](int turn, int i) { scales.b.at[i] = pick(b_[turn]); });
  }

 private:
  using Scales = StageScales<Config>;
  static constexpr uint32_t kAtOnce = Config::kScalesAtOnce;

  static FB_INLINE float4 load(const Operand& format, const Operand& operand, const Work& work,
                               int32_t line, int32_t k) {
    if constexpr (kAtOnce == 1) return {scale_as(format, operand, work.batch, line, k)};
    const int64_t bit = operand.scales.offset(work.batch, line, k);
    return *reinterpret_cast<const float4*>(operand.scales.data + (bit >> 3));
  }

  float4 a_[Scales::kCountA / kThreads + 1], b_[Scales::kCountB / kThreads + 1];
};

// Tiles in shared memory are swizzled as the copy engine does it, so that a column of 16-byte
// pieces spreads over all banks: with lines of 128 bytes, address bits 4-6 are XORed with bits 7-9.
template <int kLineBytes>
FB_INLINE uint32_t swizzled(uint32_t line, uint32_t byte) {
  return line * kLineBytes + (byte ^ (line * kLineBytes / 128 % (kLineBytes / 16) * 16));
}

}  // namespace fewbits::gemm
