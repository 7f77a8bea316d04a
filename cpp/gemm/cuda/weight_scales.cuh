// The scales, zero points and biases of weights that are decoded in registers, on their way from
// global memory to a stage. For each column of B, a stage has one of each for every
// Config::kScaleSpan of K, in the form that the decoder needs. Nested levels are multiplied on the
// way, but for micro levels: those have one bit for fewer codes than that, and stay bits.
#pragma once

#include "gemm/cuda/fragment.cuh"

namespace fewbits::gemm {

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

// Holds one column's scales or zero points for the next Config::kScalesAtOnce steps, as a stream of
// bits in registers. An entry serves kSpan of K, and one load takes kUnit entries. Each
// kRepeats units in a row are the same.
template <class Config, int kBits, int kUnit, int kSpan = Config::kScaleSpan, int kRepeats = 1>
class EntryQueue {
 public:
  // What lies past the end of K repeats the last unit.
  FB_INLINE void load(const Matrix& matrix, const BatchIndex& batch, int32_t n, int32_t first_k,
                      uint32_t end_k) {
    constexpr int kUnitBits = kUnit * kBits, kUnitK = kUnit * kSpan;
    const int32_t last_k = (end_k - 1) / kUnitK * kUnitK;
    uint64_t bits = 0;
    FB_UNROLL
    for (int unit = 0; unit < Config::kScalesAtOnce * kInStep / kUnit; ++unit) {
      const int64_t bit = matrix.offset(batch, n, lesser(first_k + unit * kUnitK, last_k));
      const int word = unit * kUnitBits / 32, up = unit * kUnitBits % 32;
      if constexpr (kUnitBits == 128) {
        const uint4 four = *reinterpret_cast<const uint4*>(matrix.data + (bit >> 3));
        words_[word] = four.x, words_[word + 1] = four.y, words_[word + 2] = four.z,
        words_[word + 3] = four.w;
      } else if constexpr (kUnitBits > 64) {
        const uint32_t* from = reinterpret_cast<const uint32_t*>(matrix.data + (bit >> 3));
        for (int i = 0; i < kUnitBits / 32; ++i) words_[word + i] = from[i];
      } else {
        if (unit % kRepeats == 0) bits = load_bits(matrix.data, bit, kUnitBits);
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

  FB_INLINE uint32_t from(int bit) const {
    const auto word = [&](int index) { return words_[lesser(index, kWords - 1)]; };
    return (uint64_t{word(bit / 32 + 1)} << 32 | word(bit / 32)) >> bit % 32;
  }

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
  FB_INLINE void load(const Problem& problem, const Work& work, int32_t n, int32_t k) {
    own_.load(level_of<kIsBias, kLevel>(problem.b), work.batch, n, k, problem.k);
    above_.load(problem, work, n, k);
  }
  FB_INLINE void pop() { own_.pop(), above_.pop(); }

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
  static constexpr int kFetched = Config::kScalesAtOnce * Config::kTileK;
  static constexpr int kRepeats = !kIsFirst && kFetched % kRun == 0 ? kRun / kSpan : 1;

  EntryQueue<Config, kFormat.element.bits, kUnit, kSpan, kRepeats> own_ = {};
  LevelQueues<Config, kIsBias, kLevel + 1, kCount - 1, false> above_;
};

template <class Config, bool kIsBias, int kLevel, bool kIsFirst>
class LevelQueues<Config, kIsBias, kLevel, 0, kIsFirst> {
 public:
  FB_INLINE void load(const Problem&, const Work&, int32_t, int32_t) {}
  FB_INLINE void pop() {}
  FB_INLINE float product(int, float top) const { return top; }
};

// Describes micro level kLevel. A stage's word has the first one's bits in its low half.
template <class Config, int kLevel>
struct MicroLevel {
  static constexpr bool kIsPresent = kLevel < Config::kMicroLevels;
  static constexpr int kRun =
      kIsPresent ? level_of<false, kLevel>(formats_of<Config>().b).column.run : Config::kScaleSpan;
  using Queue = EntryQueue<Config, Config::kScaleSpan / kRun, Config::kMicroUnit>;

  // Returns the bit of this lane's pair among the 8 codes from `first` on, which counts in the
  // span.
  static FB_INLINE bool is_set(uint32_t word, int first) {
    const uint32_t own = word >> (kRun < 8 ? ptx::lane_index() % 4 * 2 / kRun : 0);
    return kIsPresent && (own & 1u << (16 * kLevel + first / kRun)) != 0;
  }

  static FB_INLINE uint32_t times(uint32_t scales, int bit) {
    if (!kIsPresent) return scales;
    constexpr uint32_t kValues = Config::kMicroValues >> 32 * kLevel;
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

  // Returns the bits of a float, or for Scaling::kWeights those of a pair.
  static FB_INLINE uint32_t scale(const StageScales& stage, int n, int block) {
    return entry(stage, n, block);
  }

  // Returns the pair of scales of this lane's codes among the 8 from `first` on, in the stage.
  static FB_INLINE uint32_t scales_of_codes(const StageScales& stage, int n, int first) {
    const int block = first / Config::kScaleSpan, place = first % Config::kScaleSpan;
    const uint32_t coarse = scale(stage, n, block);
    if constexpr (Config::kMicroLevels == 0) return coarse;
    using First = MicroLevel<Config, 0>;
    using Second = MicroLevel<Config, 1>;
    // A block's four products are worked out once, so each pair only selects among them.
    const uint32_t bits = entry(stage, kMicroRow + n, block);
    const auto with_first = [&](int bit) {
      return Second::is_set(bits, place) ? First::times(Second::times(coarse, 1), bit)
                                         : First::times(Second::times(coarse, 0), bit);
    };
    const uint32_t clear = with_first(0), set = with_first(1);
    return First::is_set(bits, place) ? set : clear;
  }

  static FB_INLINE uint32_t biases(const StageScales& stage, int n, int block) {
    return entry(stage, Config::kTileN + n, block);
  }

  // Returns what a decoder adds to a register of integers, which subtracts their zero point.
  static FB_INLINE uint32_t offset(const StageScales& stage, int n, int block) {
    return kZeroPoints ? entry(stage, kScales * Config::kTileN + n, block) : offset_for(0);
  }

  static FB_INLINE uint32_t entry(const StageScales& stage, int row, int block) {
    return stage.rows[block / kTogether][row].at[block % kTogether];
  }

  template <class Source>
  static FB_INLINE void fill(StageScales& stage, int row, Source entry_of) {
    uint32_t words[kBlocks];
    FB_UNROLL
    for (int block = 0; block < kBlocks; ++block) words[block] = entry_of(block);
    FB_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      stage.rows[block / kTogether][row].at[block % kTogether] = words[block];
  }

  static FB_INLINE uint32_t offset_for(int32_t zero_point) {
    const int32_t offset = Config::kOffset - zero_point;
    return Config::kElementBytes == 1 ? offset * 0x01010101 : PairsOf<Config>::of(offset, offset);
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

  // Brings a tile's first scales into L2, while the previous kernel may still be running.
  template <int kThreads>
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, int thread) {
    share_out<kScales * Config::kTileN, kThreads>(thread, [&](int, int i) {
      const int32_t n = column_of_b(problem, work, i), k = work.first_step * Config::kTileK;
      const auto prefetch_level = [&](const Matrix& format, const Matrix& level) {
        if (format.is_present()) ptx::prefetch(level.data + (level.offset(work.batch, n, k) >> 3));
      };
      const Factor &format = kFormats<Config>.b, &b = problem.b;
      prefetch_level(format.scales, b.scales);
      FB_UNROLL
      for (int up = 0; up < kUpperLevels; ++up)
        prefetch_level(format.upper_scales[up], b.upper_scales[up]);
      FB_UNROLL
      for (int up = 0; up < kBiasLevels; ++up) prefetch_level(format.biases[up], b.biases[up]);
    });
  }

  // Moves a thread's share of the entries by way of its registers. One wait for global memory
  // serves several steps.
  template <int kThreads>
  class Fetcher {
   public:
    FB_INLINE void fetch(const Problem& problem, const Work& work, int32_t step, int thread) {
      const int skipped = static_cast<uint32_t>(step) % Config::kScalesAtOnce;
      if (!kAny || (skipped != 0 && step != work.first_step)) return;
      const int32_t k = (step - skipped) * Config::kTileK;
      share_out<Config::kTileN, kThreads>(thread, [&](int pass, int i) {
        const int32_t n = column_of_b(problem, work, i);
        scales_[pass].load(problem, work, n, k);
        biases_[pass].load(problem, work, n, k);
        if constexpr (Config::kMicroLevels > 0)
          first_bits_[pass].load(problem.b.scales, work.batch, n, k, problem.k);
        if constexpr (Config::kMicroLevels > 1)
          second_bits_[pass].load(problem.b.upper_scales[0], work.batch, n, k, problem.k);
        if constexpr (kZeroPoints)
          zero_points_[pass].load(problem.b.zero_points, work.batch, n, k, problem.k);
      });
      global_scale_ = problem.b.global_scale ? *problem.b.global_scale : 1.0f;
#pragma unroll 1
      for (int count = 0; count < skipped; ++count) pop();
    }

    FB_INLINE void store(StageScales& stage, int32_t, int thread) {
      const Operand& format = kFormats<Config>.b;
      share_out<Config::kTileN, kThreads>(thread, [&](int pass, int n) {
        if constexpr (kScales) {
          fill(stage, n, [&](int block) {
            const uint32_t own = decoded_scale(scales_[pass].code(block));
            if constexpr (kIsPairAlready) return own;
            constexpr bool kInPairs = Config::kScaling == Scaling::kWeights;
            const float top = kInPairs && !Config::kRoundsScales ? 1 : global_scale_;
            const float scale = scales_[pass].product_above(block, top) * bit_cast<float>(own);
            return kInPairs ? PairsOf<Config>::of(scale, scale) : bit_cast<uint32_t>(scale);
          });
        }
        if constexpr (kBiases) {
          fill(stage, Config::kTileN + n, [&](int block) {
            const float bias = biases_[pass].product(block, 1);
            return PairsOf<Config>::of(bias, bias);
          });
        }
        if constexpr (Config::kMicroLevels > 0) {
          fill(stage, kMicroRow + n, [&](int block) {
            const uint32_t second = Config::kMicroLevels > 1 ? second_bits_[pass].at(block) : 0;
            return first_bits_[pass].at(block) | second << 16;
          });
        }
        if constexpr (kZeroPoints) {
          fill(stage, kScales * Config::kTileN + n, [&](int block) {
            return offset_for(
                value_of<int32_t>(format.zero_points.element, zero_points_[pass].at(block)));
          });
        }
      });
      pop();
    }

   private:
    static constexpr int kPasses = ceil_div(Config::kTileN, kThreads);

    FB_INLINE void pop() {
      FB_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) {
        scales_[pass].pop(), zero_points_[pass].pop(), biases_[pass].pop();
        first_bits_[pass].pop(), second_bits_[pass].pop();
      }
    }

    LevelQueues<Config, false, Config::kMicroLevels, Config::kScaleLevels> scales_[kPasses];
    LevelQueues<Config, true, 0, Config::kBiasLevels> biases_[kPasses];
    typename MicroLevel<Config, 0>::Queue first_bits_[kPasses] = {};
    typename MicroLevel<Config, 1>::Queue second_bits_[kPasses] = {};
    EntryQueue<Config, Config::kCodeBits, Config::kZeroPointUnit> zero_points_[kPasses] = {};
    float global_scale_ = 1;
  };
};

}  // namespace fewbits::gemm
