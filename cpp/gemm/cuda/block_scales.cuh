// The block scales of operands that the tensor cores read as they are, such as e4m3:128. They go
// from global memory through a producer's registers to a stage, and from there to the consumers,
// which multiply each stage's sums by them.
#pragma once

#include "gemm/cuda/fragment.cuh"

namespace fewbits::gemm {

// An entry of a stage's scales serves kRowsA neighbouring rows of A, or kRowsB columns of B.
template <class Config>
struct BlockScales {
  using StageScales = typename Config::StageScales;
  static constexpr int kRowsA = Config::kScaleRowsA, kRowsB = Config::kScaleRowsB;
  static constexpr int kCountA = kRowsA ? sizeof(StageScales::a) / sizeof(float) : 0;
  static constexpr int kCountB = kRowsB ? sizeof(StageScales::b) / sizeof(float) : 0;
  static constexpr bool kAny = kCountA + kCountB > 0;

  template <int kThreads>
  static FB_INLINE void prefetch(const Problem&, const Work&, int) {}

  // Holds the scales of one lane's sums in a fragment of kWidth columns, in registers. The compiler
  // keeps one copy of those that are the same.
  template <int kWidth>
  struct OfFragment {
    float rows[2], columns[kWidth / 4];

    // Adds one stage's sums, scaled, to the float32 totals. Tensor cores keep only about 14 bits of
    // an fp8 sum, so this is worth doing even with no scales. A step with none has a weight.
    template <class Sum>
    FB_INLINE void promote(const Sum (&sums)[kWidth / 2], float weight, float* totals) const {
      FB_UNROLL
      for (int index = 0; index < kWidth / 2; ++index) {
        const float scale = rows[index / 2 % 2] * columns[index / 4 * 2 + index % 2];
        const float sum = static_cast<float>(sums[index]);
        totals[index] = kAny || Config::kStepsPerTile > 1
                            ? fma(sum, kAny ? scale : weight, totals[index])
                            : totals[index] + sum;
      }
    }
  };

  // `first_row` is a multiple of 16, and `first_column` of 8.
  template <int kWidth>
  static FB_INLINE OfFragment<kWidth> read(const StageScales& stage, uint32_t first_row,
                                           uint32_t first_column) {
    const auto scale = [&](bool of_a, uint32_t eight, uint32_t within) {
      const uint32_t rows = of_a ? kRowsA : kRowsB;
      return rows == 0 ? 1.0f
                       : (of_a ? stage.a : stage.b)[(rows < 8 ? eight + within : eight) / rows];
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

  // Moves a thread's share of the scales by way of its registers, so that the loads are under way
  // before the stage is free. A scattered load costs as much time as a row of codes does, so with
  // Config::kScalesAtOnce = 4 one load of 16 bytes serves four steps.
  template <int kThreads>
  class Fetcher {
   public:
    FB_INLINE void fetch(const Problem& problem, const Work& work, int32_t step, int thread) {
      if (step % kAtOnce != 0 && step != work.first_step) return;
      const int32_t k = (step - step % kAtOnce) * Config::kTileK;
      share_out<kCountA, kThreads>(thread, [&](int pass, int i) {
        a_[pass] = load(kFormats<Config>.a, problem.a, work, row_of_a(work, i * kRowsA), k);
      });
      share_out<kCountB, kThreads>(thread, [&](int pass, int i) {
        const int32_t n = column_of_b(problem, work, i * kRowsB);
        b_[pass] = load(kFormats<Config>.b, problem.b, work, n, k);
      });
    }

    FB_INLINE void store(StageScales& scales, int32_t step, int thread) const {
      const int index = step % kAtOnce;
      const auto pick = [&](float4 four) {
        return index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
      };
      share_out<kCountA, kThreads>(thread, [&](int pass, int i) { scales.a[i] = pick(a_[pass]); });
      share_out<kCountB, kThreads>(thread, [&](int pass, int i) { scales.b[i] = pick(b_[pass]); });
    }

   private:
    static constexpr uint32_t kAtOnce = Config::kScalesAtOnce;

    static FB_INLINE float4 load(const Operand& format, const Operand& operand, const Work& work,
                                 int32_t row, int32_t k) {
      if constexpr (kAtOnce == 1) return {scale_as(format, operand, work.batch, row, k)};
      const int64_t bit = operand.scales.offset(work.batch, row, k);
      return *reinterpret_cast<const float4*>(operand.scales.data + (bit >> 3));
    }

    float4 a_[kCountA / kThreads + 1], b_[kCountB / kThreads + 1];
  };
};

}  // namespace fewbits::gemm
