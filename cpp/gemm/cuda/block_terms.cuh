// The scales and zero points of weights that are decoded in registers, on their way from memory to
// a stage. A stage has one of each for every Config::kSpan of K, in the form that its reader needs.
#pragma once

#include "gemm/cuda/terms.cuh"

namespace fewbits::gemm {

// Where a scale that changes along K is applied. No scale is ever rounded.
enum class Scaling {
  kNone,
  kWeights,  // before the tensor cores, where their type holds the product
  kSums,     // in float32, on each block's sum
};

// The last `bytes` of it. Tables lie there: that of 8-bit scales, and then that of the codes.
template <class Config>
FB_INLINE uint8_t* end_of_shared_memory(int bytes) {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory + Config::kSharedBytes - bytes;
}

FB_INLINE constexpr uint32_t twice(uint32_t half) { return half * 0x10001; }

// Two float16 or bfloat16 numbers in a word. Before sm_90, bfloat16 has fma alone.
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

// One line's entries of a matrix for the next Config::kScalesAtOnce steps, as a stream of bits in
// registers. A load takes kUnit of them.
template <class Config, int kBits, int kUnit>
class EntryQueue {
 public:
  // What lies past the end of K repeats the last unit.
  FB_INLINE void load(const Matrix& matrix, const BatchIndex& batch, int32_t line, int32_t first_k,
                      uint32_t end_k) {
    constexpr int kUnitBits = kUnit * kBits, kUnitK = kUnit * Config::kSpan;
    const int32_t last_k = (end_k - 1) / kUnitK * kUnitK;
    FB_UNROLL
    for (int unit = 0; unit < Config::kScalesAtOnce * kInStep / kUnit; ++unit) {
      const int64_t bit = matrix.offset(batch, line, lesser(first_k + unit * kUnitK, last_k));
      const int word = unit * kUnitBits / 32, up = unit * kUnitBits % 32;
      if constexpr (kUnitBits == 128) {
        const uint4 four = *reinterpret_cast<const uint4*>(matrix.data + (bit >> 3));
        words_[word] = four.x, words_[word + 1] = four.y, words_[word + 2] = four.z,
        words_[word + 3] = four.w;
      } else {
        const uint64_t bits = load_bits(matrix.data, bit, kUnitBits) << up;
        words_[word] = (up ? words_[word] : 0) | static_cast<uint32_t>(bits);
        if (up + kUnitBits > 32) words_[word + 1] = bits >> 32;
      }
    }
  }

  FB_INLINE uint32_t at(int index) const { return from(index * kBits) & (~0u >> (32 - kBits)); }

  // Registers take no run-time index, so the next step's entries move to the front.
  FB_INLINE void pop() {
    FB_UNROLL
    for (int word = 0; word < kWords; ++word) words_[word] = from(32 * word + kInStep * kBits);
  }

 private:
  static constexpr int kInStep = Config::kTileK / Config::kSpan;
  static constexpr int kWords = ceil_div(Config::kScalesAtOnce * kInStep * kBits, 32);

  FB_INLINE uint32_t from(int bit) const {
    const auto word = [&](int index) { return words_[lesser(index, kWords - 1)]; };
    return (uint64_t{word(bit / 32 + 1)} << 32 | word(bit / 32)) >> bit % 32;
  }

  uint32_t words_[kWords];
};

// In shared memory, for one stage.
template <class Config>
struct BlockTerms {
  static constexpr int kBlocks = Config::kTileK / Config::kSpan;
  static constexpr bool kScales = Config::kScaling != Scaling::kNone;
  static constexpr bool kZeroPoints = Config::kBlockZeroPoints, kAny = kScales || kZeroPoints;

  // Up to four of a line's entries move together, and neighbouring lines meet no bank twice.
  static constexpr int kTogether = lesser(kBlocks, 4);
  struct alignas(4 * kTogether) Entries {
    uint32_t at[kTogether];
  };
  alignas(
      16) Entries rows[kBlocks / kTogether][greater((kScales + kZeroPoints) * Config::kTileN, 1)];

  // A float, or for Scaling::kWeights a pair.
  FB_INLINE uint32_t scale(int line, int block) const { return entry(line, block); }

  // What a decoder adds to a register of integers, to centre them.
  FB_INLINE uint32_t offset(int line, int block) const {
    return kZeroPoints ? entry(kScales * Config::kTileN + line, block) : offset_for(0);
  }

  FB_INLINE uint32_t entry(int row, int block) const {
    return rows[block / kTogether][row].at[block % kTogether];
  }

  template <class Source>
  FB_INLINE void fill(int row, Source entry_of) {
    uint32_t words[kBlocks];
    FB_UNROLL
    for (int block = 0; block < kBlocks; ++block) words[block] = entry_of(block);
    FB_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      rows[block / kTogether][row].at[block % kTogether] = words[block];
  }

  static FB_INLINE uint32_t offset_for(int32_t zero_point) {
    const int32_t offset = Config::kOffset - zero_point;
    return Config::kElementBytes == 1 ? offset * 0x01010101 : PairsOf<Config>::of(offset, offset);
  }

  // Decoding an 8-bit scale takes up to 19 instructions, and two warps have to keep up.
  static constexpr bool kLooksUp = kScales && Config::kScaleBits == 8;

  static FB_INLINE uint32_t* table() {
    return reinterpret_cast<uint32_t*>(end_of_shared_memory<Config>(Config::kTableBytes));
  }

  // By all threads, before a barrier.
  static FB_INLINE void fill_table() {
    for (int code = threadIdx.x; kLooksUp && code < 256; code += blockDim.x)
      table()[code] = scale_of(code);
  }

  static FB_INLINE uint32_t scale_of(uint32_t code) {
    const float scale = value_of<float>(kFormats<Config>.b.scales.element, code);
    return Config::kScaling == Scaling::kWeights ? PairsOf<Config>::of(scale, scale)
                                                 : bit_cast<uint32_t>(scale);
  }

  // A tile's first scales, while the kernel ahead may still be running.
  template <int kThreads>
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, int thread) {
    share_out<kScales * Config::kTileN, kThreads>(thread, [&](int, int i) {
      const int32_t line = line_of_b(problem, work, i), k = work.first_step * Config::kTileK;
      ptx::prefetch(problem.b.scales.data + (problem.b.scales.offset(work.batch, line, k) >> 3));
    });
  }

  // Like ScaleCarrier. One wait for memory serves several steps.
  template <int kThreads>
  class Carrier {
   public:
    FB_INLINE void fetch(const Problem& problem, const Work& work, int32_t step, int thread) {
      const int skipped = static_cast<uint32_t>(step) % Config::kScalesAtOnce;
      if (!kAny || (skipped != 0 && step != work.first_step)) return;
      const int32_t k = (step - skipped) * Config::kTileK;
      share_out<Config::kTileN, kThreads>(thread, [&](int turn, int i) {
        const int32_t line = line_of_b(problem, work, i);
        if constexpr (kScales) scales_[turn].load(problem.b.scales, work.batch, line, k, problem.k);
        if constexpr (kZeroPoints)
          zero_points_[turn].load(problem.b.zero_points, work.batch, line, k, problem.k);
      });
      global_scale_ = problem.b.global_scale ? *problem.b.global_scale : 1.0f;
#pragma unroll 1
      for (int count = 0; count < skipped; ++count) pop();
    }

    FB_INLINE void store(BlockTerms& terms, int32_t, int thread) {
      const Operand& format = kFormats<Config>.b;
      share_out<Config::kTileN, kThreads>(thread, [&](int turn, int line) {
        if constexpr (kScales) {
          terms.fill(line, [&](int block) {
            const uint32_t code = scales_[turn].at(block);
            const uint32_t scale = kLooksUp ? table()[code] : scale_of(code);
            if constexpr (Config::kScaling == Scaling::kWeights) return scale;
            return bit_cast<uint32_t>(global_scale_ * bit_cast<float>(scale));
          });
        }
        if constexpr (kZeroPoints) {
          terms.fill(kScales * Config::kTileN + line, [&](int block) {
            return offset_for(
                value_of<int32_t>(format.zero_points.element, zero_points_[turn].at(block)));
          });
        }
      });
      pop();
    }

   private:
    static constexpr int kLines = ceil_div(Config::kTileN, kThreads);

    FB_INLINE void pop() {
      FB_UNROLL
      for (int turn = 0; turn < kLines; ++turn) scales_[turn].pop(), zero_points_[turn].pop();
    }

    EntryQueue<Config, Config::kScaleBits, Config::kScaleUnit> scales_[kLines] = {};
    EntryQueue<Config, Config::kCodeBits, Config::kZeroPointUnit> zero_points_[kLines] = {};
    float global_scale_ = 1;
  };
};

}  // namespace fewbits::gemm
