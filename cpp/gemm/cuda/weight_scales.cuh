// The scales, zero points and biases of weights that are decoded in registers, on their way from
// global memory to a stage. For each column of B, a stage has one of each for every
// Config::kScaleSpan of K, in the form that the decoder needs. Nested levels are multiplied on the
// way, but for micro levels: those have one bit for fewer codes than that, and stay bits.
#pragma once

#include "gemm/cuda/fragment.cuh"
#include "gemm/cuda/level_queues.cuh"

namespace fewbits::gemm {

// Says how decode.cuh turns a code into a number.
enum class Decoding {
  kInteger,    // the code goes into the mantissa of a constant, which is then subtracted
  kFloat,      // the code's fields move to their places, and a power of two corrects the bias
  kTable,      // codes are looked up in shared memory, two at once where they fit in a byte
  kByteTable,  // 4-bit codes become bytes by a look-up in registers
  kNibbles,    // 4-bit integers are spread over bytes, where they may stay in the high halves
};

// Says where a scale that changes along K is applied.
enum class Scaling {
  kNone,
  kWeights,  // before the tensor cores, where their type holds the product or may round it
  kSums,     // in float32, on each block's sum
};

// The tables lie at addresses that are known when compiling, so nothing needs to pass them around.
template <class Config>
FB_INLINE typename Config::SharedMemory& shared_tables() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return *reinterpret_cast<typename Config::SharedMemory*>(memory);
}

FB_INLINE constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// Works on two float16 or bfloat16 numbers in a word. Before sm_90, bfloat16 has only fma.
template <class Config>
struct PairsOf {
  static FB_INLINE uint32_t of(float first, float second) {
    return numeric::narrow_pair(
        Config::kHalf ? numeric::FloatType::kFloat16 : numeric::FloatType::kBfloat16, first,
        second);
  }
  static FB_INLINE uint32_t add(uint32_t x, uint32_t y) {
    return ptx::fma_pairs<Config::kHalf>(x, twice(Config::kHalf ? 0x3c00 : 0x3f80), y);
  }
  static FB_INLINE uint32_t multiply(uint32_t x, uint32_t y) {
    return ptx::fma_pairs<Config::kHalf>(x, y, twice(0x8000));
  }
};

// The decoder gives each value times this power of two.
template <class Config>
inline constexpr float kGain =
    Config::kGainExponent < 0 ? 1.0f / (1 << -Config::kGainExponent) : 1 << Config::kGainExponent;

// Describes micro level kLevel. A stage's word has the first one's bits in its low half.
template <class Config, int kLevel>
struct MicroLevel {
  static constexpr bool kIsPresent = kLevel < Config::kMicroLevels;
  static constexpr int kRun =
      kIsPresent ? level_of<false, kLevel>(formats_of<Config>().b).column.run : Config::kScaleSpan;
  using Queue = EntryQueue<Config, Config::kScaleSpan / kRun, Config::kMicroUnit>;

  // Returns the bit of code `own` + `first` of the span. Only `first` is known when compiling, and
  // the sum of the two never carries into a run.
  static FB_INLINE bool is_set(uint32_t word, uint32_t own, int first) {
    return kIsPresent && (word >> own / kRun & 1u << (16 * kLevel + first / kRun)) != 0;
  }

  static FB_INLINE uint32_t times(uint32_t scales, int bit) {
    if (!kIsPresent) return scales;
    constexpr uint32_t kValues = static_cast<uint32_t>(Config::kMicroValues >> 32 * kLevel);
    const uint32_t value = kValues >> 16 * bit & 0xffff;
    return value == (Config::kHalf ? 0x3c00 : 0x3f80)
               ? scales
               : PairsOf<Config>::multiply(scales, twice(value));
  }
};

// Fills and reads one stage's scales and zero points.
template <class Config>
struct WeightScales {
  using StageScales = typename Config::StageScales;
  static constexpr int kBlocks = Config::kTileK / Config::kScaleSpan;
  static constexpr int kTogether = sizeof(typename Config::ScaleEntries) / sizeof(uint32_t);
  static constexpr bool kScales = Config::kScaling != Scaling::kNone;
  static constexpr bool kZeroPoints = Config::kBlockZeroPoints, kAny = kScales || kZeroPoints;
  static constexpr bool kBiases = Config::kBiasLevels > 0;
  static constexpr int kMicroRow = (1 + (kZeroPoints || kBiases)) * Config::kTileN;

  // If so, nothing multiplies a scale on its way to the stage.
  static constexpr bool kIsPairAlready =
      Config::kScaling == Scaling::kWeights && Config::kScaleLevels == 1 && !Config::kRoundsScales;

  // The shortest blocks' scales would crowd shared memory's banks, so two of them share a word.
  static constexpr bool kPacksScales =
      Config::kScaling == Scaling::kWeights && Config::kScaleSpan == 16;

  // Returns the bits of a float, or for Scaling::kWeights those of a pair.
  static FB_INLINE uint32_t scale(const StageScales& stage, int n, uint32_t block) {
    if constexpr (kPacksScales) return ptx::half_twice(entry(stage, n, block / 2), block % 2);
    return entry(stage, n, block);
  }

  // Returns the scale of code `own` + `first` of a block, twice. MicroLevel describes those two.
  static FB_INLINE uint32_t scale_of_code(const StageScales& stage, int n, int block, uint32_t own,
                                          int first) {
    const uint32_t coarse = scale(stage, n, block);
    if constexpr (Config::kMicroLevels == 0) return coarse;
    using First = MicroLevel<Config, 0>;
    using Second = MicroLevel<Config, 1>;
    // A block's four products are worked out once, so each pair only selects among them.
    const uint32_t bits = entry(stage, kMicroRow + n, block);
    const auto with_first = [&](int bit) {
      const uint32_t clear = First::times(Second::times(coarse, 0), bit);
      const uint32_t set = First::times(Second::times(coarse, 1), bit);
      return Second::is_set(bits, own, first) ? set : clear;
    };
    const uint32_t clear = with_first(0), set = with_first(1);
    return First::is_set(bits, own, first) ? set : clear;
  }

  static FB_INLINE uint32_t biases(const StageScales& stage, int n, int block) {
    return kBiases ? entry(stage, Config::kTileN + n, block) : 0;
  }

  // Scales a pair of decoded values and adds their biases, unless the sums are scaled instead.
  static FB_INLINE uint32_t applied(uint32_t values, uint32_t scales, uint32_t biases) {
    if constexpr (Config::kScaling != Scaling::kWeights) return values;
    return kBiases ? ptx::fma_pairs<Config::kHalf>(values, scales, biases)
                   : PairsOf<Config>::multiply(values, scales);
  }

  // Returns what a decoder adds to a register of integers, which subtracts their zero point.
  static FB_INLINE uint32_t offset(const StageScales& stage, int n, int block) {
    return kZeroPoints ? entry(stage, kScales * Config::kTileN + n, block) : offset_for(0);
  }

  static FB_INLINE uint32_t entry(const StageScales& stage, int row, uint32_t block) {
    return stage.rows[block / kTogether][row].at[block % kTogether];
  }

  template <int kCount = kBlocks, class Source>
  static FB_INLINE void fill(StageScales& stage, int row, Source entry_of) {
    uint32_t words[kCount];
    FB_UNROLL
    for (int block = 0; block < kCount; ++block) words[block] = entry_of(block);
    FB_UNROLL
    for (int block = 0; block < kCount; ++block)
      stage.rows[block / kTogether][row].at[block % kTogether] = words[block];
  }

  static FB_INLINE uint32_t offset_for(int32_t zero_point) {
    const int32_t offset = Config::kOffset - zero_point;
    if constexpr (Config::kDecoding != Decoding::kInteger) return offset * 0x01010101;
    return PairsOf<Config>::of(offset * kGain<Config>,
                               (offset + Config::kHighNibbleOffset) * kGain<Config>);
  }

  // All threads call this, before a barrier.
  static FB_INLINE void fill_table() {
    if constexpr (Config::kHasScaleTable) {
      for (int code = threadIdx.x; code < 256; code += blockDim.x)
        shared_tables<Config>().scale_table[code] = scale_of(code);
    }
  }

  // Decoding an 8-bit scale takes up to 19 instructions, and two warps have to keep up with the
  // consumers. So such scales are looked up.
  static FB_INLINE uint32_t decoded_scale(uint32_t code) {
    if constexpr (Config::kHasScaleTable) {
      return shared_tables<Config>().scale_table[code];
    } else {
      return scale_of(code);
    }
  }

  static FB_INLINE uint32_t scale_of(uint32_t code) {
    const float scale = value_of<float>(coarse_scales(kFormats<Config>.b).element, code);
    return kIsPairAlready ? PairsOf<Config>::of(scale, scale) : bit_cast<uint32_t>(scale);
  }

  static FB_INLINE const Matrix& coarse_scales(const Factor& b) {
    return level_of<false, Config::kMicroLevels>(b);
  }

  // Applies the factors that the weights lack. The global scale is float32, so it goes into them
  // only with scales that are rounded.
  template <int kCount>
  static FB_INLINE void finish(const Problem& problem, float (&totals)[kCount]) {
    const auto multiply = [&](float factor) {
      FB_UNROLL
      for (float& each : totals) each *= factor;
    };
    if constexpr (Config::kGainExponent != 0) multiply(1 / kGain<Config>);
    if constexpr (Config::kScaling == Scaling::kWeights && !Config::kRoundsScales) {
      if (problem.b.global_scale) multiply(*problem.b.global_scale);
    }
  }
  template <class Integer, int kCount>
  static FB_INLINE void finish(const Problem&, Integer (&)[kCount]) {}

  static FB_INLINE float global_scale(const Problem& problem) {
    return problem.b.global_scale ? *problem.b.global_scale : 1.0f;
  }

  // Holds the entries of one column for the next steps. One wait for global memory serves them all.
  class Column {
   public:
    static FB_INLINE void prefetch(const Problem& problem, const Work& work, int32_t n, int32_t k) {
      const auto prefetch_level = [&](const Matrix& format, const Matrix& level) {
        if (format.is_present()) ptx::prefetch(level.data + (level.offset(work.batch, n, k) >> 3));
      };
      const Factor &format = kFormats<Config>.b, &b = problem.b;
      prefetch_level(format.scales, b.scales);
      prefetch_level(format.zero_points, b.zero_points);
      FB_UNROLL
      for (int up = 0; up < kUpperLevels; ++up)
        prefetch_level(format.upper_scales[up], b.upper_scales[up]);
      FB_UNROLL
      for (int up = 0; up < kBiasLevels; ++up) prefetch_level(format.biases[up], b.biases[up]);
    }

    FB_INLINE void aim(const Problem& problem, const Work& work, int32_t n) {
      for_each(problem.b,
               [&](auto& queue, const Matrix& level) { queue.aim(level, work.batch, n); });
    }
    FB_INLINE void load(const Problem& problem, int32_t k) {
      for_each(problem.b,
               [&](auto& queue, const Matrix& level) { queue.load(level, k, problem.k); });
    }
    FB_INLINE void unpack() {
      for_each(kFormats<Config>.b, [](auto& queue, const Matrix&) { queue.unpack(); });
    }
    FB_INLINE void pop() {
      for_each(kFormats<Config>.b, [](auto& queue, const Matrix&) { queue.pop(); });
    }

    FB_INLINE void store(StageScales& stage, int n, float global_scale) const {
      if constexpr (kScales) {
        constexpr bool kInPairs = Config::kScaling == Scaling::kWeights;
        const auto own = [&](int block) { return decoded_scale(scales_.code(block)); };
        const auto scale = [&](int block) {
          const float top = kInPairs && !Config::kRoundsScales ? 1 : global_scale;
          return scales_.product_above(block, top) * bit_cast<float>(own(block));
        };
        fill<(kBlocks >> kPacksScales)>(stage, n, [&](int index) {
          const int first = index << kPacksScales, second = first + kPacksScales;
          if constexpr (!kInPairs) return bit_cast<uint32_t>(scale(first));
          if constexpr (!kIsPairAlready) return PairsOf<Config>::of(scale(first), scale(second));
          return kPacksScales ? ptx::permute(own(first), own(second), 0x7610) : own(first);
        });
      }
      if constexpr (kBiases) {
        fill(stage, Config::kTileN + n, [&](int block) {
          const float bias = biases_.product(block, kGain<Config>);
          return PairsOf<Config>::of(bias, bias);
        });
      }
      if constexpr (Config::kMicroLevels > 0) {
        fill(stage, kMicroRow + n, [&](int block) {
          const uint32_t second = Config::kMicroLevels > 1 ? second_bits_.at(block) : 0;
          return first_bits_.at(block) | second << 16;
        });
      }
      if constexpr (kZeroPoints) {
        fill(stage, kScales * Config::kTileN + n, [&](int block) {
          const Element& element = kFormats<Config>.b.zero_points.element;
          return offset_for(value_of<int32_t>(element, zero_points_.at(block)));
        });
      }
    }

   private:
    template <class Visit>
    FB_INLINE void for_each(const Factor& b, Visit visit) {
      scales_.for_each(b, visit);
      biases_.for_each(b, visit);
      if constexpr (Config::kMicroLevels > 0) visit(first_bits_, b.scales);
      if constexpr (Config::kMicroLevels > 1) visit(second_bits_, b.upper_scales[0]);
      if constexpr (kZeroPoints) visit(zero_points_, b.zero_points);
    }

    static constexpr int kZeroPointRun = formats_of<Config>().b.zero_points.column.run;

    LevelQueues<Config, false, Config::kMicroLevels, Config::kScaleLevels> scales_;
    LevelQueues<Config, true, 0, Config::kBiasLevels> biases_;
    typename MicroLevel<Config, 0>::Queue first_bits_ = {};
    typename MicroLevel<Config, 1>::Queue second_bits_ = {};
    EntryQueue<Config, Config::kCodeBits, Config::kZeroPointUnit, Config::kScaleSpan, kZeroPointRun>
        zero_points_ = {};
  };

  // Brings a tile's first entries into L2, while the previous kernel may still be running.
  template <int kThreads>
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, int thread) {
    share_out<kAny * Config::kTileN, kThreads>(thread, [&](int, int i) {
      Column::prefetch(problem, work, column_of_b(problem, work, i),
                       work.first_step * Config::kTileK);
    });
  }

  // Moves a thread's share of a tile's columns to the stages.
  template <int kThreads>
  class Fetcher {
   public:
    FB_INLINE void fetch(const Problem& problem, const Work& work, int32_t step, int thread) {
      const int skipped = static_cast<uint32_t>(step) % Config::kScalesAtOnce;
      if (!kAny || (skipped != 0 && step != work.first_step)) return;
      const auto load = [&](int32_t first_step) {
        share_out<Config::kTileN, kThreads>(thread, [&](int pass, int i) {
          columns_[pass].aim(problem, work, column_of_b(problem, work, i));
          columns_[pass].load(problem, first_step * Config::kTileK);
        });
      };
      if (!Config::kLoadsScalesAhead || step == work.first_step) load(step - skipped);
      FB_UNROLL
      for (Column& each : columns_) each.unpack();
      if constexpr (Config::kLoadsScalesAhead) load(step - skipped + Config::kScalesAtOnce);
      global_scale_ = global_scale(problem);
#pragma unroll 1
      for (int count = 0; count < skipped; ++count) pop();
    }

    FB_INLINE void store(StageScales& stage, int32_t, int thread) {
      share_out<Config::kTileN, kThreads>(
          thread, [&](int pass, int n) { columns_[pass].store(stage, n, global_scale_); });
      pop();
    }

   private:
    FB_INLINE void pop() {
      FB_UNROLL
      for (Column& each : columns_) each.pop();
    }

    Column columns_[ceil_div(Config::kTileN, kThreads)];
    float global_scale_ = 1;
  };
};

}  // namespace fewbits::gemm
