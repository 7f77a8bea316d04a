// The GEMV's math for weights of 4 or 8 bits, on the tensor cores of any chip.
//
// Layouts: B's codes are packed along K, in rows that are aligned to 16 bytes. A has any layout.
// Tile:    8 or 16 rows of A by 16 or 32 columns of B. Each warp takes 128 bytes of each column in
//          a step, as two chunks. A lane loads 16 bytes of a chunk straight into its registers.
// Speed:   memory is the limit. With no pipeline to fill and no cluster to meet, a small layer
// takes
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
 public:
  static constexpr int kBits = Config::kCodeBits, kWordCodes = 32 / kBits;
  static constexpr int kLaneCodes = 4 * kWordCodes, kChunkCodes = 4 * kLaneCodes, kChunks = 2;
  static constexpr int kSharers = Config::kTileK / (kChunks * kChunkCodes);
  static constexpr bool kIsUnscaled = true;

  static FB_INLINE void prepare() {
    Decoder<Config>::fill_code_table();
    Reader<Config, false>::fill_scale_table();
    Reader<Config, true>::fill_tables();
  }

  // Brings a warp's share of a tile's first steps into L2.
  static FB_INLINE void prefetch(const Problem& problem, const Work& work) {
    for (int step = 0; step < kStepsAhead; ++step)
      prefetch_step(problem, work, first_k(work.first_step + step));
  }

  template <class Shared>
  static FB_INLINE void add(const Problem& problem, const Work& work, Shared& shared) {
    const Decoder<Config> decoder;
    Sum totals[kRowBlocks][kColumnBlocks][4] = {};
    const uint32_t end_k = lesser<int64_t>(int64_t{work.end_step} * Config::kTileK, problem.k);
    uint32_t k = first_k(work.first_step);
#pragma unroll 1
    for (; k + kChunks * kChunkCodes <= end_k; k += Config::kTileK) {
      add_step<kChunks, false>(problem, work, decoder, k, totals);
    }
#pragma unroll 1
    for (; k < end_k; k += kChunkCodes) add_step<1, true>(problem, work, decoder, k, totals);
    FB_UNROLL
    for (int index = 0; index < 4 * kRowBlocks * kColumnBlocks; ++index) {
      const int i = index % 4, row_block = index / 4 % kRowBlocks, block = index / 4 / kRowBlocks;
      Sum total = totals[row_block][block][i];
      if constexpr (kIsFloat) total *= later_scale(problem);
      const int row = 16 * row_block + i / 2 * 8 + ptx::lane_index() / 4;
      shared[threadIdx.x / 32][8 * block + ptx::lane_index() % 4 * 2 + i % 2][row] = total;
    }
  }

 private:
  using Sum = typename Config::Total;
  using Pairs = PairsOf<Config>;
  static constexpr int kRowBlocks = Config::kTileN / 16, kColumnBlocks = Config::kTileM / 8;
  static constexpr int kStepsAhead = 2;
  static constexpr bool kIsFloat = static_cast<Sum>(0.5) != 0;

  static FB_INLINE uint32_t first_k(uint32_t step) {
    return step * Config::kTileK + threadIdx.x / 32 * kChunks * kChunkCodes;
  }

  // Each lane takes half of a line.
  static FB_INLINE void prefetch_step(const Problem& problem, const Work& work, uint32_t first) {
    const int32_t k = first + ptx::lane_index() % 2 * kChunkCodes;
    if (k >= problem.k || first >= problem.k) return;
    FB_UNROLL
    for (int row = 0; row < Config::kTileN; row += 16) {
      const Run run{work.batch, column_of_b(problem, work, row + ptx::lane_index() / 2), k, k};
      ptx::prefetch(Reader<Config, false>::start_of_run(problem.b.values, run));
    }
  }

  // The 16-bit type holds a value times its block's scale, but not times the global scale too.
  static constexpr bool kDefersGlobalOfB =
      Config::kScaling == Scaling::kWeights && !Config::kRoundsScales;

  static FB_INLINE float later_scale(const Problem& problem) {
    const float *of_a = problem.a.global_scale, *of_b = problem.b.global_scale;
    return ((Config::kSharingA & 0xff) && of_a ? *of_a : 1.0f) *
           (kDefersGlobalOfB && of_b ? *of_b : 1.0f);
  }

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

  // Holds a lane's codes of one column of B in a chunk.
  struct Weights {
    uint32_t words[4];
    Factors factors[4];

    FB_INLINE uint32_t pair(const Decoder<Config>& decoder, int index) const {
      const int word = 2 * index / kWordCodes;
      const Factors& own = factors[word];
      const uint32_t values = decoder.pair_of(words[word], index % (kWordCodes / 2), own.offset);
      if constexpr (Config::kScaling != Scaling::kWeights) return values;
      if constexpr (Config::kBiasLevels == 0) return Pairs::multiply(values, own.scale);
      return ptx::fma_pairs<Config::kHalf>(values, own.scale, own.bias);
    }
  };

  static FB_INLINE Run run_of_b(const Problem& problem, const Work& work, int row, int32_t k) {
    return {work.batch, column_of_b(problem, work, 8 * row + ptx::lane_index() / 4), k,
            k + kLaneCodes};
  }

  static FB_INLINE void load_factors(const Factor& b, Run run, Factors (&factors)[4]) {
    Levels<float, kLaneCodes> levels;
    const float global = !kDefersGlobalOfB && b.global_scale ? *b.global_scale : 1.0f;
    Reader<Config, false>::read_levels(b, run, global, levels);
    const auto pair = [](float x) { return Pairs::of(x, x); };
    FB_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int i = word * kWordCodes;
      const float scale = levels.scales[i];
      factors[word] = {
          pair(Config::kOffset - levels.zero_points[i]),
          Config::kScaling == Scaling::kWeights ? pair(scale) : bit_cast<uint32_t>(scale),
          pair(levels.biases[i])};
    }
  }

  // Where a whole chunk has the same factors, the lanes of a quad each load those of another one.
  template <int kCount>
  static FB_INLINE void load_all_factors(const Problem& problem, const Work& work, int32_t first,
                                         int32_t k, Weights (&weights)[kCount][2 * kRowBlocks]) {
    FB_UNROLL
    for (int row = 0; row < 2 * kRowBlocks; row += 2) {
      if constexpr (kCount == 2 && Config::kSharesFactors) {
        const int lane = ptx::lane_index();
        Factors own[4];
        load_factors(problem.b,
                     run_of_b(problem, work, row + lane % 2, first + lane / 2 % 2 * kChunkCodes),
                     own);
        FB_UNROLL
        for (int index = 0; index < 4; ++index) {
          const Factors shared = own[0].of_lane(index);
          for (Factors& each : weights[index / 2][row + index % 2].factors) each = shared;
        }
      } else {
        FB_UNROLL
        for (int index = 0; index < 2 * kCount; ++index) {
          load_factors(problem.b,
                       run_of_b(problem, work, row + index % 2, k + index / 2 * kChunkCodes),
                       weights[index / 2][row + index % 2].factors);
        }
      }
    }
  }

  // Loads the elements of A that meet a lane's codes, in the decoder's pairs.
  static FB_INLINE void load_a(const Problem& problem, const Work& work, int row, int32_t k,
                               uint32_t (&pairs)[kLaneCodes / 2]) {
    const Run run{work.batch, row_of_a(work, row), k, k + kLaneCodes};
    constexpr Storage kStorage = formats_of<Config>().a.values.element.storage;
    constexpr bool kIsReady = kStorage == (Config::kHalf ? Storage::kFloat16 : Storage::kBfloat16);
    const auto element = [](int index, int half) {
      return 2 * index / kWordCodes * kWordCodes +
             Decoder<Config>::code_in_pair(index % (kWordCodes / 2), half);
    };
    if constexpr (kIsReady) {
      const auto codes =
          Reader<Config, true>::template load_codes<kLaneCodes>(problem.a.values, run);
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
      Reader<Config, true>::read_run(problem.a, run, 1, values);
      FB_UNROLL
      for (int index = 0; index < kLaneCodes / 2; ++index)
        pairs[index] = Pairs::of(values[element(index, 0)], values[element(index, 1)]);
    }
  }

  // Only a ragged step may reach past the end of K, where a lane multiplies zeros.
  template <int kCount, bool kIsRagged>
  static FB_INLINE void add_step(const Problem& problem, const Work& work,
                                 const Decoder<Config>& decoder, uint32_t first,
                                 Sum (&totals)[kRowBlocks][kColumnBlocks][4]) {
    const int lane = ptx::lane_index();
    const uint32_t own = first + lane % 4 * kLaneCodes;
    const int32_t k = kIsRagged ? lesser<uint32_t>(own, problem.k - kLaneCodes) : own;
    const uint32_t mask = !kIsRagged || own < problem.k ? ~0u : 0;
    Weights weights[kCount][2 * kRowBlocks];
    FB_UNROLL
    for (int index = 0; index < kCount * 2 * kRowBlocks; ++index) {
      const int chunk = index % kCount, row = index / kCount;
      const Run run = run_of_b(problem, work, row, k);
      const uint8_t* from = Reader<Config, false>::start_of_run(problem.b.values, run);
      ptx::load_once(weights[chunk][row].words, from + 64 * chunk);
      for (uint32_t& word : weights[chunk][row].words) word &= mask;
    }
    load_all_factors(problem, work, first, k, weights);
    if (!kIsRagged) prefetch_step(problem, work, first + kStepsAhead * Config::kTileK);
    FB_UNROLL
    for (int chunk = 0; chunk < kCount; ++chunk) {
      uint32_t a[kColumnBlocks][kLaneCodes / 2];
      FB_UNROLL
      for (int block = 0; block < kColumnBlocks; ++block) {
        load_a(problem, work, 8 * block + lane / 4, k + chunk * kChunkCodes, a[block]);
        for (uint32_t& pair : a[block]) pair &= mask;
      }
      add_chunk(decoder, weights[chunk], a, totals);
    }
  }

  // The float32 sum of a chunk of integers is exact, since it is below 2^24.
  static FB_INLINE void add_chunk(const Decoder<Config>& decoder,
                                  const Weights (&weights)[2 * kRowBlocks],
                                  const uint32_t (&a)[kColumnBlocks][kLaneCodes / 2],
                                  Sum (&totals)[kRowBlocks][kColumnBlocks][4]) {
    float sums[kRowBlocks][kColumnBlocks][4] = {};
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 4 * kRowBlocks; ++index) {
      const int row_block = index % kRowBlocks, first = index / kRowBlocks * 2;
      uint32_t fragment[4];
      FB_UNROLL
      for (int i = 0; i < 4; ++i)
        fragment[i] = weights[2 * row_block + i % 2].pair(decoder, first + i / 2);
      FB_UNROLL
      for (int block = 0; block < kColumnBlocks; ++block)
        Config::mma(sums[row_block][block], fragment, &a[block][first]);
    }
    FB_UNROLL
    for (int index = 0; index < 4 * kRowBlocks * kColumnBlocks; ++index) {
      const int i = index % 4, row_block = index / 4 % kRowBlocks, block = index / 4 / kRowBlocks;
      const float sum = sums[row_block][block][i];
      Sum& total = totals[row_block][block][i];
      if constexpr (Config::kScaling == Scaling::kSums) {
        total = fma(sum, bit_cast<float>(weights[2 * row_block + i / 2].factors[0].scale), total);
      } else {
        total += kIsFloat ? static_cast<Sum>(sum) : static_cast<Sum>(static_cast<int32_t>(sum));
      }
    }
  }
};

}  // namespace fewbits::gemm
