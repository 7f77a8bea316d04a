// The GEMV's math for weights of 4 or 8 bits, on the tensor cores of any chip.
//
// Layouts: B's codes are packed along K, in rows that are aligned to 16 bytes. A has any layout.
// Tile:    8 rows of A by 16 or 32 columns of B. Each warp takes 128 bytes of each column in
//          a step, as two chunks. A lane loads 16 bytes of a chunk straight into its registers.
// Speed:   the latency of memory is the limit. With no pipeline to fill and no cluster to meet, a
// small layer takes
//          little more than one trip to memory.
//
// A sum takes its terms in any order. So a lane decodes its codes in the order that is quickest,
// and puts the elements of A in the same one.
#pragma once

#include "gemm/cuda/decode.cuh"
#include "gemm/cuda/gemv.cuh"

namespace fewbits::gemm {

template <class Config>
class DecodingDots {
  using Sum = typename Config::Total;
  using Pairs = PairsOf<Config>;
  using OfA = Reader<Config, true>;
  using OfB = Reader<Config, false>;
  static constexpr int kBits = Config::kCodeBits, kWordCodes = 32 / kBits;
  static constexpr int kLaneCodes = 4 * kWordCodes, kChunkCodes = 4 * kLaneCodes, kChunks = 2;
  static constexpr int kRowBlocks = Config::kTileN / 16, kRows = 2 * kRowBlocks;
  static constexpr bool kIsFloat = static_cast<Sum>(0.5) != 0;
  // Where a whole chunk has the same factors, the lanes of a quad each load those of another one.
  static constexpr int kOwnRuns = Config::kSharesFactors ? 1 : 2 * kChunks;
  // The 16-bit type holds a value times its block's scale, but not times the global scale too.
  static constexpr bool kDefersGlobalOfB =
      Config::kScaling == Scaling::kWeights && !Config::kRoundsScales;
  static constexpr int kPrefetchedSteps = 2;
  // Loading A a step ahead too gains an H200 a tenth, but 4-bit tables lack the registers for it.
  static constexpr bool kLoadsAAhead = Config::kDecoding != Decoding::kTable || kBits == 8;

 public:
  static constexpr int kSharers = Config::kTileK / (kChunks * kChunkCodes);
  static constexpr bool kIsUnscaled = true, kIsPipelined = true;

  struct Loads {
    uint32_t words[kChunks][kRows][4];
    typename OfB::template LevelLoads<kLaneCodes> levels[kRowBlocks][kOwnRuns];
    float global_scale;
    typename OfA::template RunLoads<kLaneCodes> a[kChunks];
  };

  static FB_INLINE void prepare() {
    Decoder<Config>::fill_code_table();
    OfB::fill_scale_table();
    OfA::fill_tables();
  }

  // Brings a warp's share of a tile's first steps into L2.
  FB_INLINE void prefetch(const Problem& problem, const Work& work) const {
    const int lane = ptx::lane_index();
    FB_UNROLL
    for (int index = 0; index < kPrefetchedSteps * kRowBlocks; ++index) {
      const int32_t k = within_k(problem, first_k(work.first_step + index / kRowBlocks, lane % 2));
      const Run run{work.batch, column_of_b(problem, work, index % kRowBlocks * 16 + lane / 2), k,
                    k};
      ptx::prefetch(OfB::start_of_run(problem.b.values, run));
      if (index < kRowBlocks && Config::kScaling != Scaling::kNone)
        ptx::prefetch(OfB::start_of_run(problem.b.scales, run));
      if (index < kRowBlocks && Config::kBlockZeroPoints)
        ptx::prefetch(OfB::start_of_run(problem.b.zero_points, run));
    }
  }

  FB_INLINE Loads load(const Problem& problem, const Work& work, int32_t step) const {
    const Factor& b = problem.b;
    Loads loads;
    FB_UNROLL
    for (int index = 0; index < kChunks * kRows; ++index) {
      const int chunk = index % kChunks, row = index / kChunks;
      const Run run = run_of_b(problem, work, row, own_k(step, chunk));
      ptx::load_once(loads.words[chunk][row], OfB::start_of_run(b.values, run));
    }
    FB_UNROLL
    for (int index = 0; index < kRowBlocks * kOwnRuns; ++index) {
      const int row_block = index / kOwnRuns, own = index % kOwnRuns;
      const Run run = run_of_levels(problem, work, step, row_block, own);
      loads.levels[row_block][own] = OfB::template load_levels<kLaneCodes>(b, run);
    }
    loads.global_scale = !kDefersGlobalOfB && b.global_scale ? *b.global_scale : 1.0f;
    if constexpr (kLoadsAAhead) load_a(problem, work, step, loads);
    return loads;
  }

  FB_INLINE void load_short(const Problem& problem, const Work& work, int32_t step,
                            Loads& loads) const {
    if constexpr (!kLoadsAAhead) load_a(problem, work, step, loads);
  }

  FB_INLINE void add(const Problem& problem, const Work& work, int32_t step, Loads loads) {
    if (first_k(step, 0) >= problem.k) return;
    uint32_t a[kChunks][kLaneCodes / 2];
    FB_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk)
      pair_up(problem.a, run_of_a(problem, work, step, chunk), loads.a[chunk], a[chunk]);
    // Past the end of K a lane multiplies zeros.
    if (first_k(step, kChunks) > problem.k) {
      FB_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const uint32_t mask = own_k(step, chunk) < problem.k ? ~0u : 0;
        FB_UNROLL
        for (int i = 0; i < kLaneCodes / 2; ++i) a[chunk][i] &= mask, ptx::hold(a[chunk][i]);
        FB_UNROLL
        for (int i = 0; i < 4 * kRows; ++i) loads.words[chunk][i / 4][i % 4] &= mask;
      }
    }
    FB_UNROLL
    for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
      Factors factors[2 * kChunks][4];
      decode_factors(problem, work, step, row_block, loads, factors);
      add_row_block(row_block, loads, factors, a);
    }
  }

  // Moves this warp's sums to shared[warp][row of A][column of B].
  template <class Shared>
  FB_INLINE void share(const Problem& problem, Shared& shared) {
    const float *of_a = problem.a.global_scale, *of_b = problem.b.global_scale;
    const float scale = ((Config::kSharingA & 0xff) && of_a ? *of_a : 1.0f) *
                        (kDefersGlobalOfB && of_b ? *of_b : 1.0f);
    FB_UNROLL
    for (int index = 0; index < 4 * kRowBlocks; ++index) {
      Sum& total = totals_[index / 4][index % 4];
      if constexpr (kIsFloat) total *= scale;
      const int m = ptx::lane_index() % 4 * 2 + index % 2,
                n = index / 2 * 8 + ptx::lane_index() / 4;
      shared[warp_][m][n] = total;
      total = 0;
    }
  }

 private:
  // These are the numbers of a word of codes, as the decoder takes them.
  struct Factors {
    uint32_t offset, scale, bias;  // Each is a pair, but for a scale that multiplies sums.

    // Returns those of one lane in this one's quad.
    FB_INLINE Factors of_lane(int lane) const {
      const auto take = [&](bool is_used, uint32_t x) {
        return is_used ? __shfl_sync(~0u, x, lane, 4) : x;
      };
      return {take(Config::kBlockZeroPoints, offset),
              take(Config::kScaling != Scaling::kNone, scale), take(Config::kBiasLevels > 0, bias)};
    }
  };

  FB_INLINE uint32_t first_k(uint32_t step, int chunk) const {
    return step * Config::kTileK + (warp_ * kChunks + chunk) * kChunkCodes;
  }
  FB_INLINE uint32_t own_k(int32_t step, int chunk) const {
    return first_k(step, chunk) + ptx::lane_index() % 4 * kLaneCodes;
  }
  static FB_INLINE int32_t within_k(const Problem& problem, uint32_t k) {
    return lesser<uint32_t>(k, problem.k - kLaneCodes);
  }

  static FB_INLINE Run run_of_b(const Problem& problem, const Work& work, int row, uint32_t k) {
    const int32_t n = column_of_b(problem, work, 8 * row + ptx::lane_index() / 4);
    return {work.batch, n, within_k(problem, k), within_k(problem, k) + kLaneCodes};
  }

  // A block of rows has four runs in a step: a lane's two rows in each chunk.
  FB_INLINE Run run_of_levels(const Problem& problem, const Work& work, int32_t step, int row_block,
                              int own) const {
    const int index = Config::kSharesFactors ? ptx::lane_index() % 4 : own;
    return run_of_b(problem, work, 2 * row_block + index % 2, own_k(step, index / 2));
  }

  FB_INLINE void decode_factors(const Problem& problem, const Work& work, int32_t step,
                                int row_block, const Loads& loads,
                                Factors (&factors)[2 * kChunks][4]) const {
    const auto pair = [](float x) { return Pairs::of(x, x); };
    FB_UNROLL
    for (int own = 0; own < kOwnRuns; ++own) {
      Levels<float, kLaneCodes> levels;
      OfB::decode_levels(problem.b, run_of_levels(problem, work, step, row_block, own),
                         loads.global_scale, loads.levels[row_block][own], levels);
      FB_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int i = word * kWordCodes;
        const float scale = levels.scales[i];
        factors[own][word] = {
            pair(Config::kOffset - levels.zero_points[i]),
            Config::kScaling == Scaling::kWeights ? pair(scale) : bit_cast<uint32_t>(scale),
            pair(levels.biases[i])};
      }
    }
    if constexpr (Config::kSharesFactors) {
      const Factors own = factors[0][0];
      FB_UNROLL
      for (int index = 0; index < 2 * kChunks; ++index) {
        const Factors shared = own.of_lane(index);
        for (Factors& each : factors[index]) each = shared;
      }
    }
  }

  FB_INLINE void load_a(const Problem& problem, const Work& work, int32_t step,
                        Loads& loads) const {
    FB_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk)
      loads.a[chunk] =
          OfA::template load_run<kLaneCodes>(problem.a, run_of_a(problem, work, step, chunk));
  }

  FB_INLINE Run run_of_a(const Problem& problem, const Work& work, int32_t step, int chunk) const {
    const int32_t k = within_k(problem, own_k(step, chunk));
    return {work.batch, row_of_a(work, ptx::lane_index() / 4), k, k + kLaneCodes};
  }

  // Puts the elements of A that meet a lane's codes in the decoder's pairs.
  static FB_INLINE void pair_up(const Factor& a, Run run,
                                const typename OfA::template RunLoads<kLaneCodes>& loads,
                                uint32_t (&pairs)[kLaneCodes / 2]) {
    constexpr Storage kStorage = formats_of<Config>().a.values.element.storage;
    constexpr bool kIsReady = kStorage == (Config::kHalf ? Storage::kFloat16 : Storage::kBfloat16);
    const auto element = [](int index, int half) {
      return 2 * index / kWordCodes * kWordCodes +
             Decoder<Config>::code_in_pair(index % (kWordCodes / 2), half);
    };
    if constexpr (kIsReady) {
      const auto& codes = loads.codes;
      FB_UNROLL
      for (int index = 0; index < kLaneCodes / 2; ++index) {
        const int first = element(index, 0), second = element(index, 1);
        pairs[index] = first / 2 == second / 2
                           ? codes.words[first / 2]
                           : ptx::permute(codes.words[first / 2], codes.words[second / 2],
                                          first % 2 ? 0x7632 : 0x5410);
      }
    } else {
      float values[kLaneCodes];
      OfA::decode_run(a, run, 1, loads, values);
      FB_UNROLL
      for (int index = 0; index < kLaneCodes / 2; ++index)
        pairs[index] = Pairs::of(values[element(index, 0)], values[element(index, 1)]);
    }
  }

  FB_INLINE uint32_t decoded(uint32_t word, int pair, const Factors& factors) const {
    const uint32_t values = decoder_.pair_of(word, pair, factors.offset);
    if constexpr (Config::kScaling != Scaling::kWeights) return values;
    if constexpr (Config::kBiasLevels == 0) return Pairs::multiply(values, factors.scale);
    return ptx::fma_pairs<Config::kHalf>(values, factors.scale, factors.bias);
  }

  // The float32 sum of a chunk of integers is exact, since it is below 2^24.
  FB_INLINE void add_row_block(int row_block, const Loads& loads,
                               const Factors (&factors)[2 * kChunks][4],
                               const uint32_t (&a)[kChunks][kLaneCodes / 2]) {
    float sums[kChunks][4] = {};
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 4 * kChunks; ++index) {
      const int chunk = index % kChunks, first = index / kChunks * 2;
      uint32_t fragment[4];
      FB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int pair = first + i / 2, word = 2 * pair / kWordCodes;
        fragment[i] = decoded(loads.words[chunk][2 * row_block + i % 2][word],
                              pair % (kWordCodes / 2), factors[2 * chunk + i % 2][word]);
      }
      Config::mma(sums[chunk], fragment, &a[chunk][first]);
    }
    FB_UNROLL
    for (int index = 0; index < 4 * kChunks; ++index) {
      const float sum = sums[index / 4][index % 4];
      Sum& total = totals_[row_block][index % 4];
      if constexpr (Config::kScaling == Scaling::kSums) {
        total = fma(sum, bit_cast<float>(factors[index / 2][0].scale), total);
      } else {
        total += kIsFloat ? static_cast<Sum>(sum) : static_cast<Sum>(static_cast<int32_t>(sum));
      }
    }
  }

  const int warp_ = ptx::warp_index();
  Decoder<Config> decoder_;
  Sum totals_[kRowBlocks][4] = {};
};

}  // namespace fewbits::gemm
