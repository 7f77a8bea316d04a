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

  // Brings a warp's share of a step into L2.
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, int32_t step) {
    const uint32_t k = first_k(step);
    if (k >= problem.k) return;
    const int32_t n = column_of_b(problem, work, ptx::lane_index() % Config::kTileN);
    const Factor& b = problem.b;
    ptx::prefetch(b.values.data + (b.values.offset(work.batch, n, k) >> 3));
    if constexpr (Config::kScaling != Scaling::kNone)
      ptx::prefetch(b.scales.data + (b.scales.offset(work.batch, n, k) >> 3));
  }

  template <class Shared>
  static FB_INLINE void add(const Problem& problem, const Work& work, Shared& shared) {
    const Decoder<Config> decoder;
    Sum totals[kRowBlocks][kColumnBlocks][4] = {};
#pragma unroll 1
    for (int32_t step = work.first_step; step < work.end_step; ++step) {
      if (first_k(step) >= problem.k) break;
      Weights weights[kChunks][2 * kRowBlocks];
      FB_UNROLL
      for (int index = 0; index < kChunks * 2 * kRowBlocks; ++index) {
        const int chunk = index % kChunks, row = index / kChunks;
        weights[chunk][row].load(problem, work, 8 * row + ptx::lane_index() / 4,
                                 own_k(step, chunk));
      }
      if (step + 1 < work.end_step) prefetch(problem, work, step + 1);
      FB_UNROLL
      for (int chunk = 0; chunk < kChunks; ++chunk)
        add_chunk(problem, work, decoder, own_k(step, chunk), weights[chunk], totals);
    }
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
  static constexpr bool kIsFloat = static_cast<Sum>(0.5) != 0;

  static FB_INLINE uint32_t first_k(uint32_t step) {
    return step * Config::kTileK + threadIdx.x / 32 * kChunks * kChunkCodes;
  }
  static FB_INLINE uint32_t own_k(int32_t step, int chunk) {
    return first_k(step) + chunk * kChunkCodes + ptx::lane_index() % 4 * kLaneCodes;
  }

  // The 16-bit type holds a value times its block's scale, but not times the global scale too.
  static constexpr bool kDefersGlobalOfB =
      Config::kScaling == Scaling::kWeights && !Config::kRoundsScales;

  static FB_INLINE float later_scale(const Problem& problem) {
    const float *of_a = problem.a.global_scale, *of_b = problem.b.global_scale;
    return ((Config::kSharingA & 0xff) && of_a ? *of_a : 1.0f) *
           (kDefersGlobalOfB && of_b ? *of_b : 1.0f);
  }

  // Holds a lane's codes of one column of B in a chunk. Past the end of K they are zeros.
  struct Weights {
    uint32_t words[4];
    Levels<float, kLaneCodes> levels;

    FB_INLINE void load(const Problem& problem, const Work& work, int column, uint32_t k) {
      const Factor& b = problem.b;
      const int32_t n = column_of_b(problem, work, column);
      const int32_t within = lesser<uint32_t>(k, problem.k - kLaneCodes);
      ptx::load_once(words, b.values.data + (b.values.offset(work.batch, n, within) >> 3),
                     k < problem.k);
      const float global = !kDefersGlobalOfB && b.global_scale ? *b.global_scale : 1.0f;
      Reader<Config, false>::read_levels(b, {work.batch, n, within, within + kLaneCodes}, global,
                                         levels);
    }

    FB_INLINE uint32_t pair(const Decoder<Config>& decoder, int index) const {
      const int word = 2 * index / kWordCodes, first = word * kWordCodes;
      const float offset = Config::kOffset - levels.zero_points[first];
      const uint32_t values =
          decoder.pair_of(words[word], index % (kWordCodes / 2), Pairs::of(offset, offset));
      if constexpr (Config::kScaling != Scaling::kWeights) return values;
      const uint32_t scales = Pairs::of(levels.scales[first], levels.scales[first]);
      if constexpr (Config::kBiasLevels == 0) return Pairs::multiply(values, scales);
      return ptx::fma_pairs<Config::kHalf>(values, scales,
                                           Pairs::of(levels.biases[first], levels.biases[first]));
    }
  };

  // Loads the elements of A that meet a lane's codes, in the decoder's pairs.
  static FB_INLINE void load_a(const Problem& problem, const Work& work, int row, uint32_t k,
                               uint32_t (&pairs)[kLaneCodes / 2]) {
    const int32_t m = row_of_a(work, row), within = lesser<uint32_t>(k, problem.k - kLaneCodes);
    const Run run{work.batch, m, within, within + kLaneCodes};
    constexpr Storage kStorage = formats_of<Config>().a.values.element.storage;
    constexpr bool kIsReady = kStorage == (Config::kHalf ? Storage::kFloat16 : Storage::kBfloat16);
    uint32_t codes[kLaneCodes];
    float values[kLaneCodes];
    if constexpr (kIsReady) {
      Reader<Config, true>::load_codes(problem.a.values, run, codes);
    } else {
      Reader<Config, true>::read_run(problem.a, run, 1, values);
    }
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 2; ++index) {
      const int word = 2 * index / kWordCodes * kWordCodes, pair = index % (kWordCodes / 2);
      const int first = word + Decoder<Config>::code_in_pair(pair, 0);
      const int second = word + Decoder<Config>::code_in_pair(pair, 1);
      pairs[index] =
          kIsReady ? codes[first] | codes[second] << 16 : Pairs::of(values[first], values[second]);
    }
    if (k < problem.k) return;
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 2; ++index) pairs[index] = 0;
  }

  // The float32 sum of a chunk of integers is exact, since it is below 2^24.
  static FB_INLINE void add_chunk(const Problem& problem, const Work& work,
                                  const Decoder<Config>& decoder, uint32_t k,
                                  const Weights (&weights)[2 * kRowBlocks],
                                  Sum (&totals)[kRowBlocks][kColumnBlocks][4]) {
    uint32_t a[kColumnBlocks][kLaneCodes / 2];
    FB_UNROLL
    for (int block = 0; block < kColumnBlocks; ++block)
      load_a(problem, work, 8 * block + ptx::lane_index() / 4, k, a[block]);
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
        total = fma(sum, weights[2 * row_block + i / 2].levels.scales[0], total);
      } else {
        total += kIsFloat ? static_cast<Sum>(sum) : static_cast<Sum>(static_cast<int32_t>(sum));
      }
    }
  }
};

}  // namespace fewbits::gemm
