// What the epilogue of a tensor-core kernel needs besides the sums: the scales, bias and zero
// points of a tile's rows and columns. They wait in shared memory, as a Config::EpilogueOperands.
#pragma once

#include "gemm/cuda/across_k.cuh"
#include "gemm/cuda/fragment.cuh"
#include "gemm/cuda/requantize.cuh"

namespace fewbits::gemm {

// Fills and reads one tile's operands.
template <class Config>
class EpilogueOperands {
 public:
  FB_INLINE explicit EpilogueOperands(typename Config::EpilogueOperands& shared)
      : shared_(shared) {}

  template <int kThreads>
  FB_INLINE void load(const Problem& problem, const Work& work, int thread) const {
    const auto m = [&](int i) { return row_of_a(work, i); };
    const auto n = [&](int i) { return column_of_b(problem, work, i); };
    const BatchIndex& batch = work.batch;
    const float alpha = problem.alpha().real;
    if (thread == 0) shared_.first_m = work.first_m, shared_.first_n = work.first_n;
    if (thread == 0 && Config::kRequantization != Requantization::kGeneral) {
      Requantizer<Config>::prepare(problem, work, shared_.requantizer);
    }
    if constexpr (Config::kDenseC && !Config::kPhased) prefetch_c<kThreads>(problem, work, thread);
    if constexpr (Config::kPhased) {
      const Phases<Config> phase(work.phase);
      fill<true, kThreads>(shared_.rows, thread, [&](int i) {
        return phase.row_of_d(problem.gather, work.first_m + i, work.end_m);
      });
    }
    const auto a_factor = [&](int i) {
      return alpha * scale_as(kFormats<Config>.a, problem.a, batch, m(i), 0);
    };
    fill<Config::kFactorsA, kThreads>(shared_.a_factors, thread, a_factor);
    const float shared_factor = Config::kFoldedFactors ? a_factor(0) : 1.0f;
    fill<Config::kFactorsB, kThreads>(shared_.b_factors, thread, [&](int i) {
      return shared_factor * scale_as(kFormats<Config>.b, problem.b, batch, n(i), 0);
    });
    fill<Config::kBias, kThreads>(shared_.biases, thread, [&](int i) {
      return load_as(kFormats<Config>.bias, 0.0f, problem.bias, batch, 0, n(i));
    });
    fill<kZeroA, kThreads>(shared_.a_zero_points, thread, [&](int i) {
      return load_as(kFormats<Config>.a.zero_points, 0, problem.a.zero_points, batch, m(i), 0);
    });
    fill<kZeroB, kThreads>(shared_.b_zero_points, thread, [&](int i) {
      return load_as(kFormats<Config>.b.zero_points, 0, problem.b.zero_points, batch, n(i), 0);
    });
  }

  // Returns `work` with the position that load() saved, which spares the reader its divisions.
  FB_INLINE Work placed(Work work) const {
    work.first_m = shared_.first_m, work.first_n = shared_.first_n;
    return work;
  }

  // Returns which row of D one of the tile's rows is, or -1 if it is none.
  FB_INLINE int32_t stored_row(const Work& work, int m) const {
    if constexpr (Config::kPhased) return shared_.rows[m];
    return work.first_m + m < work.end_m ? work.first_m + m : -1;
  }

  // Does the same, but gives a row that can be read in any case.
  FB_INLINE int32_t read_row(const Work& work, int m) const {
    return Config::kPhased ? greater(stored_row(work, m), 0) : row_of_a(work, m);
  }

  FB_INLINE float a_factor(const Problem& problem, int m) const {
    if constexpr (Config::kFoldedFactors) return 1.0f;
    return Config::kFactorsA ? shared_.a_factors[m] : static_cast<float>(problem.given_alpha.real);
  }
  FB_INLINE float b_factor(int n) const { return Config::kFactorsB ? shared_.b_factors[n] : 1.0f; }
  FB_INLINE float bias(int n) const { return Config::kBias ? shared_.biases[n] : 0.0f; }
  FB_INLINE Requantizer<Config> requantizer() const { return {shared_.requantizer}; }

  // Turns sums of a b into sums of (a - za) (b - zb). Steps on the way may wrap, but results fit.
  template <class Sum, int kCount>
  FB_INLINE void subtract_zero_points(const Problem& problem, const Work& work, int first_row,
                                      int first_column, Sum (&sums)[kCount]) const {
    if constexpr (kZeroA || kZeroB) {
      const uint32_t depth =
          lesser(work.end_step * Config::kTileK, problem.k) - work.first_step * Config::kTileK;
      FB_UNROLL
      for (int index = 0; index < kCount; ++index) {
        const TileCoord at = coord_of<Config>(first_row, first_column, index);
        const uint32_t b_zero = kZeroB ? shared_.b_zero_points[at.n] : 0;
        if constexpr (kZeroB) ptx::add_product(sums[index], -b_zero, shared_.a_sums[at.m]);
        if constexpr (kZeroA) {
          ptx::add_product(sums[index], shared_.a_zero_points[at.m],
                           depth * b_zero - shared_.b_sums[at.n]);
        }
      }
    }
  }

 private:
  static constexpr bool kZeroA = Config::kZeroPointsA, kZeroB = Config::kZeroPointsB;

  // A short product would otherwise wait for memory once for each chunk of its epilogue.
  template <int kThreads>
  static FB_INLINE void prefetch_c(const Problem& problem, const Work& work, int thread) {
    constexpr int kLine = 1024 / kFormats<Config>.c.values.element.bits;
    constexpr int kLines = ceil_div(Config::kTileN, kLine);
    const Matrix& c = problem.c.values;
#pragma unroll 4
    for (int index = thread; index < Config::kTileM * kLines; index += kThreads) {
      const int32_t n = column_of_b(problem, work, index % kLines * kLine);
      ptx::prefetch(c.data + (c.offset(work.batch, row_of_a(work, index / kLines), n) >> 3));
    }
  }

  // All the loads go out before the first store.
  template <bool kIsNeeded, int kThreads, class T, int kCount, class Source>
  static FB_INLINE void fill(T (&array)[kCount], int thread, Source value_at) {
    if constexpr (kIsNeeded) {
      T values[ceil_div(kCount, kThreads)];
      share_out<kCount, kThreads>(thread, [&](int pass, int i) { values[pass] = value_at(i); });
      share_out<kCount, kThreads>(thread, [&](int pass, int i) { array[i] = values[pass]; });
    }
  }

  typename Config::EpilogueOperands& shared_;
};

// Adds up each row's 8-bit codes as its stages pass through shared memory. A zero point thus needs
// no pass over the operand beforehand, and no stored sums that could go stale.
template <class Config, int kThreads>
class RowSums {
 public:
  FB_INLINE void add(const uint8_t* a_tile, const uint8_t* b_tile, int thread) {
    if constexpr (Config::kZeroPointsB)
      add<true, Config::kTileM, Config::kSignedA>(a_tile, thread, a_);
    if constexpr (Config::kZeroPointsA)
      add<false, Config::kTileN, Config::kSignedB>(b_tile, thread, b_);
  }

  FB_INLINE void store(typename Config::EpilogueOperands& operands, int thread) const {
    share_out<Config::kZeroPointsB * Config::kTileM, kThreads>(
        thread, [&](int pass, int row) { operands.a_sums[row] = a_[pass]; });
    share_out<Config::kZeroPointsA * Config::kTileN, kThreads>(
        thread, [&](int pass, int row) { operands.b_sums[row] = b_[pass]; });
  }

 private:
  template <bool kIsA, int kRows, bool kSigned>
  static FB_INLINE void add(const uint8_t* tile, int thread, int32_t* sums) {
    constexpr int kVectors = Config::kTileK / 16;
    share_out<kRows, kThreads>(thread, [&](int pass, int row) {
      if constexpr (Config::kAcrossK) {
        sums[pass] += AcrossK<Config, kIsA>::template sum_of_row<kSigned>(tile, row);
        return;
      }
      // There are two chains, since each addition waits for the one before.
      int32_t halves[2] = {sums[pass], 0};
      FB_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        // The order within a row is free, so lanes start on different banks.
        const int rotated = vector ^ (row * kVectors / 8 % kVectors);
        const uint4 codes = reinterpret_cast<const uint4*>(tile)[row * kVectors + rotated];
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
        for (int i = 0; i < 4; ++i) {
          int32_t& sum = halves[i % 2];
          sum = kSigned ? __dp4a(static_cast<int32_t>(words[i]), 0x01010101, sum)
                        : __dp4a(words[i], 0x01010101u, static_cast<uint32_t>(sum));
        }
      }
      sums[pass] = halves[0] + halves[1];
    });
  }

  int32_t a_[ceil_div(Config::kTileM, kThreads)] = {};
  int32_t b_[ceil_div(Config::kTileN, kThreads)] = {};
};

}  // namespace fewbits::gemm
