// The GEMV for weights of 4 or 8 bits, on the tensor cores of any chip.
//
// Layouts: B's codes are packed along K, in rows that are aligned to 16 bytes. A has any layout.
// Tile:    8 rows of A by 16 columns of B. A step takes 128 bytes of each column, as two chunks,
//          and a lane loads 16 bytes of a chunk straight into its registers. A block stretches over
//          several tiles, so that one block for each SM covers N. Its warps take equal shares of
//          all their steps, and add up their sums at the end.
// Speed:   memory and the decoder's instructions are the limit, and for a small layer latency is.
#pragma once

#include "gemm/cuda/shared_rows.cuh"

namespace fewbits::gemm {

// Multiplies 16 columns of B by the rows of A, one step at a time.
template <class Config>
class DecodingDots {
  using Sum = typename Config::Total;
  using Pairs = PairsOf<Config>;
  using OfB = Reader<Config, false>;
  using Rows = SharedRows<Config>;
  static constexpr int kWordCodes = Rows::kWordCodes, kLaneCodes = Rows::kLaneCodes;
  static constexpr int kChunkCodes = Rows::kChunkCodes, kChunks = 2;
  static constexpr bool kIsFloat = static_cast<Sum>(0.5) != 0;
  // A lane has two columns in each chunk. Where a whole chunk has the same factors, the lanes of a
  // quad each load those of another of these four runs.
  static constexpr int kRuns = 2 * kChunks, kOwnRuns = Config::kSharesFactors ? 1 : kRuns;
  // The 16-bit type holds a value times its block's scale, but not times the global scale too.
  static constexpr bool kDefersGlobalOfB =
      Config::kScaling == Scaling::kWeights && !Config::kRoundsScales;

 public:
  struct Loads {
    uint32_t words[kRuns][4];
    typename OfB::template LevelLoads<kLaneCodes> levels[kOwnRuns];
  };

  FB_INLINE DecodingDots(const Problem& problem, const Work& work, int tile)
      : problem_(problem), work_(work), first_column_(Config::kTileN * tile) {}

  // Brings a step's codes and levels into L2.
  FB_INLINE void prefetch(int32_t step) const {
    const int lane = ptx::lane_index();
    const int32_t k = within_k(step * Config::kTileK + lane % 2 * kChunkCodes);
    const Run run{work_.batch, column_of_b(problem_, work_, first_column_ + lane / 2), k, k};
    ptx::prefetch(OfB::start_of_run(problem_.b.values, run));
    OfB::prefetch_levels(problem_.b, run);
  }

  FB_INLINE Loads load(int32_t step) const {
    Loads loads;
    FB_UNROLL
    for (int run = 0; run < kRuns; ++run)
      ptx::load_once(loads.words[run], OfB::start_of_run(problem_.b.values, run_of(step, run)));
    FB_UNROLL
    for (int own = 0; own < kOwnRuns; ++own)
      loads.levels[own] = OfB::template load_levels<kLaneCodes>(problem_.b, own_run(step, own));
    return loads;
  }

  // Adds up the steps from `step` to before `end`, given the loads of the first. It moves the sums
  // to shared[row of A][column of B].
  template <class Shared>
  FB_INLINE void multiply(const Rows& rows, int32_t step, int32_t end, Loads loads,
                          Shared& shared) const {
    const float *of_a = problem_.a.global_scale, *of_b = problem_.b.global_scale;
    const float global_a = (Config::kSharingA & 0xff) && of_a ? *of_a : 1.0f;
    const float global_b = of_b && Config::kScaling != Scaling::kNone ? *of_b : 1.0f;
    const Decoder<Config> decoder;
    Sum totals[4] = {};
#pragma unroll 1
    for (; step < end; ++step) {
      Loads next;
      if (step + 1 < end) next = load(step + 1);
      // Past the end of K, A has zeros. They must not meet an infinity.
      if (Config::kHasInfinities && (step + 1) * Config::kTileK > problem_.k) {
        quant::cuda::keep_branch();
        FB_UNROLL
        for (int i = 0; i < 4 * kRuns; ++i)
          loads.words[i / 4][i % 4] &= own_k(step, i / 8) < problem_.k ? ~0u : 0;
      }
      Factors factors[kRuns][4];
      decode_factors(step, loads, kDefersGlobalOfB ? 1.0f : global_b, factors);
      add(decoder, rows, step, loads, factors, totals);
      loads = next;
    }
    FB_UNROLL
    for (int index = 0; index < 4; ++index) {
      if constexpr (kIsFloat) totals[index] *= global_a * (kDefersGlobalOfB ? global_b : 1.0f);
      const TileCoord at = coord_of<Config>(0, 0, index);
      shared[at.m][at.n] = totals[index];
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

  static FB_INLINE uint32_t own_k(uint32_t step, int chunk) {
    return step * Config::kTileK + chunk * kChunkCodes + ptx::lane_index() % 4 * kLaneCodes;
  }
  FB_INLINE int32_t within_k(uint32_t k) const {
    return lesser<uint32_t>(k, problem_.k - kLaneCodes);
  }

  FB_INLINE Run run_of(int32_t step, int run) const {
    const int column = first_column_ + run % 2 * 8 + ptx::lane_index() / 4;
    const int32_t k = within_k(own_k(step, run / 2));
    return {work_.batch, column_of_b(problem_, work_, column), k, k + kLaneCodes};
  }
  FB_INLINE Run own_run(int32_t step, int own) const {
    return run_of(step, Config::kSharesFactors ? ptx::lane_index() % 4 : own);
  }

  FB_INLINE void decode_factors(int32_t step, const Loads& loads, float global,
                                Factors (&factors)[kRuns][4]) const {
    const auto pair = [](float x) { return Pairs::of(x, x); };
    FB_UNROLL
    for (int own = 0; own < kOwnRuns; ++own) {
      Levels<float, kLaneCodes> levels;
      OfB::decode_levels(problem_.b, own_run(step, own), global, loads.levels[own], levels);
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
      for (int index = 0; index < kRuns; ++index) {
        const Factors shared = own.of_lane(index);
        for (Factors& each : factors[index]) each = shared;
      }
    }
  }

  static FB_INLINE uint32_t decoded(const Decoder<Config>& decoder, uint32_t word, int pair,
                                    const Factors& factors) {
    const uint32_t values = decoder.pair_of(word, pair, factors.offset);
    if constexpr (Config::kScaling != Scaling::kWeights) return values;
    if constexpr (Config::kBiasLevels == 0) return Pairs::multiply(values, factors.scale);
    return ptx::fma_pairs<Config::kHalf>(values, factors.scale, factors.bias);
  }

  // The float32 sum of a chunk of integers is exact, since it is below 2^24.
  static FB_INLINE void add(const Decoder<Config>& decoder, const Rows& rows, uint32_t step,
                            const Loads& loads, const Factors (&factors)[kRuns][4],
                            Sum (&totals)[4]) {
    uint32_t a[kChunks][kLaneCodes / 2];
    FB_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk)
      rows.load(step * Config::kTileK + chunk * kChunkCodes, a[chunk]);
    float sums[kChunks][4] = {};
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 4 * kChunks; ++index) {
      const int chunk = index % kChunks, first = index / kChunks * 2;
      uint32_t fragment[4];
      FB_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int pair = first + i / 2, word = 2 * pair / kWordCodes, run = 2 * chunk + i % 2;
        fragment[i] =
            decoded(decoder, loads.words[run][word], pair % (kWordCodes / 2), factors[run][word]);
      }
      Config::mma(sums[chunk], fragment, &a[chunk][first]);
    }
    FB_UNROLL
    for (int index = 0; index < 4 * kChunks; ++index) {
      const float sum = sums[index / 4][index % 4];
      Sum& total = totals[index % 4];
      if constexpr (Config::kScaling == Scaling::kSums) {
        total = fma(sum, bit_cast<float>(factors[index / 2][0].scale), total);
      } else {
        total += kIsFloat ? static_cast<Sum>(sum) : static_cast<Sum>(static_cast<int32_t>(sum));
      }
    }
  }

  const Problem& problem_;
  const Work& work_;
  int first_column_;
};

template <class Config>
class DecodingGemv {
 public:
  // If the kernel quantizes A, it gets the floats in place of a workspace.
  static FB_INLINE void run(const Problem& first, const void* floats) {
    Schedule<Config> schedule(first);
    Work work;
    // Without groups the block's work is known while the previous kernel may still be running.
    if constexpr (Config::kGrouped) prepare();
    if (!schedule.next(first, work)) return start_after_previous_kernel<Config>();
    const Problem& problem = problem_of<Config>(first, work);
    const Shares shares(problem, work);
    prefetch(problem, work, shares);
    if constexpr (!Config::kGrouped) prepare();

    auto& sums = shared_tables<Config>().sums;
    const int warp = ptx::warp_index();
    Segment own = shares.first_of(warp);
    const SharedRows<Config> rows(problem, work);
    typename Dots::Loads loads = Dots(problem, work, own.tile).load(own.first);
    rows.fill(problem, work, floats);
#pragma unroll 1
    while (own.first < own.end) {
      // No two segments have the same sum of their tile and their warp.
      Dots(problem, work, own.tile)
          .multiply(rows, own.first, own.end, loads, sums[own.tile + warp]);
      own = shares.after(own);
      if (own.first < own.end) loads = Dots(problem, work, own.tile).load(own.first);
    }
    __syncthreads();
    write(problem, work, shares, sums);
  }

 private:
  using Dots = DecodingDots<Config>;

  // Names the steps that a warp takes of one tile, and counts those that it has left after them.
  struct Segment {
    int32_t tile, first, end, left;
  };

  // Lays the steps of the block's tiles end to end, and gives each warp an equal share.
  struct Shares {
    uint32_t columns, steps, all, each;

    FB_INLINE Shares(const Problem& problem, const Work& work)
        : columns(lesser(problem.n - work.first_n, Config::kTileN * problem.piece.stretch)),
          steps(work.end_step),
          all(ceil_div(columns, Config::kTileN) * steps),
          each(ceil_div(all, Config::kWarps)) {}

    FB_INLINE Segment first_of(int warp) const {
      const uint32_t first = lesser(warp * each, all), tile = first / steps;
      return from(tile, first - tile * steps, lesser(each, all - first));
    }
    FB_INLINE Segment after(Segment last) const { return from(last.tile + 1, 0, last.left); }
    FB_INLINE Segment from(int32_t tile, int32_t first, int32_t count) const {
      const int32_t end = lesser<int32_t>(first + count, steps);
      return {tile, first, end, first + count - end};
    }
  };

  static FB_INLINE void prepare() {
    Decoder<Config>::fill_code_table();
    Reader<Config, false>::fill_scale_table();
    if constexpr (!Config::kQuantizesInput) Reader<Config, true>::fill_tables();
    __syncthreads();
    start_after_previous_kernel<Config>();
  }

  // Brings the first step of each segment into L2, and what the epilogue will read. On an H200,
  // prefetching any more only delays the loads.
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, const Shares& shares) {
#pragma unroll 1
    for (Segment own = shares.first_of(ptx::warp_index()); own.first < own.end;
         own = shares.after(own)) {
      Dots(problem, work, own.tile).prefetch(own.first);
    }
    const auto prefetch_row = [&](const Matrix& format, const Matrix& matrix, bool is_bias) {
      if (!format.is_present() || threadIdx.x >= shares.columns) return;
      const int32_t n = work.first_n + threadIdx.x;
      ptx::prefetch(matrix.data +
                    (matrix.offset(work.batch, is_bias ? 0 : n, is_bias ? n : 0) >> 3));
    };
    prefetch_row(kFormats<Config>.bias, problem.bias, true);
    if constexpr (Config::kScaling == Scaling::kNone)
      prefetch_row(kFormats<Config>.b.scales, problem.b.scales, false);
  }

  template <class Shared>
  static FB_INLINE void write(const Problem& problem, const Work& work, const Shares& shares,
                              const Shared& sums) {
    const int rows = lesser(work.end_m - work.first_m, Config::kTileM);
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < rows * shares.columns; index += blockDim.x) {
      const uint32_t row = rows == 1 ? 0 : index / shares.columns;
      const uint32_t column = index - row * shares.columns, tile = column / Config::kTileN;
      typename Config::Total sum = 0;
      FB_UNROLL
      for (int warp = 0; warp < Config::kWarps; ++warp) {
        const uint32_t first = warp * shares.each;
        if (first < (tile + 1) * shares.steps && first + shares.each > tile * shares.steps)
          sum += sums[tile + warp][row][column % Config::kTileN];
      }
      write_result<typename Config::Total, NeedsOf<Config>>(problem, work.batch, work.first_m + row,
                                                            work.first_n + column, {sum, 0}, true);
    }
  }
};

}  // namespace fewbits::gemm
