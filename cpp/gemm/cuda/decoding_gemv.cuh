// The GEMV for weights of 4 or 8 bits, on the tensor cores of any chip.
//
// Layouts: B's codes are packed along K, in rows that are aligned to 16 bytes. A has any layout.
// Tile:    8 rows of A by 16 columns of B. A step takes 128 bytes of each column, as two chunks,
//          and a lane loads 16 bytes of a chunk straight into its registers. A block stretches over
//          several tiles, so that one block for each SM covers N. Its warps take equal shares of
//          all their steps, and add up their sums at the end. Where an expression combines
//          siblings, the block has the same tiles of each.
// Speed:   memory and the decoder's instructions are the limit, and for a small layer latency is.
#pragma once

#include "gemm/cuda/shared_rows.cuh"

namespace fewbits::gemm {

// To weight_scales.cuh, the two chunks of a warp's 16 columns are 32 columns of one chunk each. So
// a lane fetches all the scales of one of those, with few loads, and passes them on in a stage.
template <class Config>
struct ChunksAsColumns : Config {
  static constexpr int kTileN = 32, kTileK = Config::kTileK / 2;
};

// Multiplies 16 columns of B by the rows of A, one step at a time.
template <class Config>
class DecodingDots {
  using Sum = typename Config::Total;
  using Rows = SharedRows<Config>;
  using Scales = WeightScales<ChunksAsColumns<Config>>;
  using StageScales = typename Config::StageScales;
  static constexpr int kWordCodes = Rows::kWordCodes, kLaneCodes = Rows::kLaneCodes;
  static constexpr int kChunkCodes = Rows::kChunkCodes, kChunks = 2;
  static constexpr int kRuns = 2 * kChunks;  // A lane has two columns in each chunk.
  static constexpr bool kIsFloat = static_cast<Sum>(0.5) != 0;

 public:
  FB_INLINE DecodingDots(const Problem& problem, const Work& work, int tile) : problem_(&problem) {
    const auto column = [&](int i) {
      return column_of_b(problem, work, Config::kTileN * tile + i);
    };
    scales_.aim(problem, work, column(threadIdx.x % 16));
    FB_UNROLL
    for (int below = 0; below < 2; ++below) {
      const int32_t n = column(8 * below + ptx::lane_index() / 4);
      rows_[below] = problem.b.values.offset(work.batch, n, 0) >> 3;
      ptx::hold(rows_[below]);
    }
  }

  // Brings a step's codes and scales into L2.
  static FB_INLINE void prefetch(const Problem& problem, const Work& work, int tile, int32_t step) {
    const int32_t n = column_of_b(problem, work, Config::kTileN * tile + threadIdx.x % 16);
    const int32_t k = within_k(problem, first_k(step, ptx::lane_index() / 16));
    ptx::prefetch(problem.b.values.data + (problem.b.values.offset(work.batch, n, k) >> 3));
    Scales::Column::prefetch(problem, work, n, k);
  }

  FB_INLINE void start(int32_t step) { load_codes(step, codes_), load_scales(step); }

  // Adds up the steps from `step`, which was started, to before `end`. It moves the sums to
  // shared[row of A][column of B].
  template <class Shared>
  FB_INLINE void multiply(const Rows& rows, int32_t step, int32_t end, Shared& shared) {
    const float* of_a = problem_->a.global_scale;
    const float global_a = (Config::kSharingA & 0xff) && of_a ? *of_a : 1.0f;
    const float global_b = Scales::global_scale(*problem_);
    StageScales& scales = shared_tables<Config>().scales[ptx::warp_index()];
    const Decoder<Config> decoder;
    Sum totals[4] = {};
#pragma unroll 1
    for (; step < end; ++step) {
      Codes next;
      if (step + 1 < end) load_codes(step + 1, next);
      // Past the end of K, A has zeros. They must not meet an infinity.
      if (Config::kHasInfinities && (step + 1) * Config::kTileK > problem_->k) {
        quant::cuda::keep_branch();
        FB_UNROLL
        for (int i = 0; i < 4 * kRuns; ++i)
          codes_.words[i / 4][i % 4] &= first_k(step, i / 8) + own_code() < problem_->k ? ~0u : 0;
      }
      if constexpr (Scales::kAny) {
        __syncwarp();
        scales_.unpack();
        scales_.store(scales, ptx::lane_index(), global_b);
        __syncwarp();
        if (step + 1 < end) load_scales(step + 1);
      }
      add(decoder, rows, step, codes_, scales, totals);
      codes_ = next;
    }
    Scales::finish(*problem_, totals);
    FB_UNROLL
    for (int index = 0; index < 4; ++index) {
      if constexpr (kIsFloat) totals[index] *= global_a;
      const TileCoord at = coord_of<Config>(0, 0, index);
      shared[at.m][at.n] = totals[index];
    }
  }

 private:
  struct Codes {
    uint32_t words[kRuns][4];
  };

  static FB_INLINE uint32_t first_k(uint32_t step, int chunk) {
    return step * Config::kTileK + chunk * kChunkCodes;
  }
  static FB_INLINE uint32_t own_code() { return threadIdx.x % 4 * kLaneCodes; }
  static FB_INLINE int row_in_stage(int run) { return 8 * run + ptx::lane_index() / 4; }

  static FB_INLINE uint32_t within_k(const Problem& problem, uint32_t k) {
    return lesser<uint32_t>(k, problem.k - kLaneCodes);
  }

  FB_INLINE void load_codes(int32_t step, Codes& codes) const {
    FB_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t k = within_k(*problem_, first_k(step, run / 2) + own_code());
      ptx::load_once(codes.words[run],
                     problem_->b.values.data + rows_[run % 2] + k / (8 / Config::kCodeBits));
    }
  }
  FB_INLINE void load_scales(int32_t step) {
    scales_.load(*problem_, first_k(step, ptx::lane_index() / 16));
  }

  // Decodes one of the pairs in this lane's run of a column.
  static FB_INLINE uint32_t decoded(const Decoder<Config>& decoder, const Codes& codes,
                                    const StageScales& scales, int run, int pair) {
    constexpr int kSpan = Config::kScaleSpan, kPairs = kWordCodes / 2;
    const int row = row_in_stage(run), first = pair / kPairs * kWordCodes;
    const uint32_t block = own_code() / kSpan | first / kSpan;
    const uint32_t values = decoder.pair_of(codes.words[run][pair / kPairs], pair % kPairs,
                                            Scales::offset(scales, row, block));
    if constexpr (Config::kScaling != Scaling::kWeights) return values;
    const auto scale = [&](int half) {
      const int code = first + Decoder<Config>::code_in_pair(pair % kPairs, half);
      return Scales::scale_of_code(scales, row, block, own_code() % kSpan, code % kSpan);
    };
    const uint32_t factors = Config::kMicroLevels == 0 || Config::kDecoding == Decoding::kTable
                                 ? scale(0)
                                 : __byte_perm(scale(0), scale(1), 0x7610);
    return Scales::applied(values, factors, Scales::biases(scales, row, block));
  }

  // The float32 sum of a chunk of integers is exact, since it is below 2^24.
  static FB_INLINE void add(const Decoder<Config>& decoder, const Rows& rows, uint32_t step,
                            const Codes& codes, const StageScales& scales, Sum (&totals)[4]) {
    uint32_t a[kChunks][kLaneCodes / 2];
    FB_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) rows.load(first_k(step, chunk), a[chunk]);
    float sums[kChunks][4] = {};
    FB_UNROLL
    for (int index = 0; index < kLaneCodes / 4 * kChunks; ++index) {
      const int chunk = index % kChunks, first = index / kChunks * 2;
      uint32_t fragment[4];
      FB_UNROLL
      for (int i = 0; i < 4; ++i)
        fragment[i] = decoded(decoder, codes, scales, 2 * chunk + i % 2, first + i / 2);
      Config::mma(sums[chunk], fragment, &a[chunk][first]);
    }
    FB_UNROLL
    for (int index = 0; index < 4 * kChunks; ++index) {
      const float sum = sums[index / 4][index % 4];
      Sum& total = totals[index % 4];
      if constexpr (Config::kScaling == Scaling::kSums) {
        total = fma(sum, bit_cast<float>(Scales::scale(scales, row_in_stage(index / 2), 0)), total);
      } else if constexpr (kIsFloat) {
        total += sum;
      } else {
        total += static_cast<int32_t>(sum * (1 / kGain<Config>));
      }
    }
  }

  const Problem* problem_;
  uint64_t rows_[2];  // These count the bytes before this lane's two columns.
  typename Scales::Column scales_;
  Codes codes_;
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
    Problem in_turn = sibling(problem, work, shares.sibling_of(own.tile));
    const Problem& current = kProducts > 1 ? in_turn : problem;
    Dots dots(current, work, shares.place_of(own.tile));
    dots.start(own.first);
    rows.fill(problem, work, floats);
#pragma unroll 1
    while (own.first < own.end) {
      // No two segments have the same sum of their tile and their warp.
      dots.multiply(rows, own.first, own.end, sums[own.tile + warp]);
      own = shares.after(own);
      if (own.first == own.end) break;
      in_turn = sibling(problem, work, shares.sibling_of(own.tile));
      dots = Dots(current, work, shares.place_of(own.tile));
      dots.start(own.first);
    }
    __syncthreads();
    write(problem, work, shares, sums);
  }

 private:
  using Dots = DecodingDots<Config>;
  static constexpr int kProducts = Config::kProductsInTurn;

  static FB_INLINE Problem sibling(const Problem& problem, Work work, int index) {
    work.sibling = index;
    return kProducts > 1 ? problem_of<Config>(problem, work) : problem;
  }

  // Names the steps that a warp takes of one tile, and counts those that it has left after them.
  struct Segment {
    int32_t tile, first, end, left;
  };

  // Lays the steps of the block's tiles end to end, and gives each warp an equal share.
  struct Shares {
    uint32_t columns, tiles, steps, all, each;

    FB_INLINE Shares(const Problem& problem, const Work& work)
        : columns(lesser(problem.n - work.first_n, Config::kTileN * problem.piece.stretch)),
          tiles(ceil_div(columns, Config::kTileN)),
          steps(work.end_step),
          all(kProducts * tiles * steps),
          each(ceil_div(all, Config::kWarps)) {}

    // The tiles of each combined sibling follow those of the one before.
    FB_INLINE int sibling_of(uint32_t tile) const {
      int count = 0;
      for (int i = 1; i < kProducts; ++i) count += tile >= i * tiles;
      return count;
    }
    FB_INLINE int place_of(uint32_t tile) const { return tile - sibling_of(tile) * tiles; }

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
    Decoder<Config>::fill_tables();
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
      Dots::prefetch(sibling(problem, work, shares.sibling_of(own.tile)), work,
                     shares.place_of(own.tile), own.first);
    }
    if (const Matrix& bias = problem.bias;
        kFormats<Config>.bias.is_present() && threadIdx.x < shares.columns) {
      ptx::prefetch(bias.data + (bias.offset(work.batch, 0, work.first_n + threadIdx.x) >> 3));
    }
  }

  template <class Shared>
  static FB_INLINE void write(const Problem& problem, const Work& work, const Shares& shares,
                              const Shared& sums) {
    const int rows = lesser(work.end_m - work.first_m, Config::kTileM);
#pragma unroll 1
    for (uint32_t index = threadIdx.x; index < rows * shares.columns; index += blockDim.x) {
      const uint32_t row = rows == 1 ? 0 : index / shares.columns;
      const uint32_t column = index - row * shares.columns;
      const auto sum_of = [&](int product) {
        const uint32_t tile = product * shares.tiles + column / Config::kTileN;
        typename Config::Total sum = 0;
        FB_UNROLL
        for (int warp = 0; warp < Config::kWarps; ++warp) {
          const uint32_t first = warp * shares.each;
          if (first < (tile + 1) * shares.steps && first + shares.each > tile * shares.steps)
            sum += sums[tile + warp][row][column % Config::kTileN];
        }
        return sum;
      };
      const int32_t m = work.first_m + row, n = work.first_n + column;
      if constexpr (kProducts == 1) {
        write_result<typename Config::Total, NeedsOf<Config>>(problem, work.batch, m, n,
                                                              {sum_of(0), 0}, true);
      } else {
        float ys[kProducts];
        FB_UNROLL
        for (int i = 0; i < kProducts; ++i) {
          const Problem own = sibling(problem, work, i);
          ys[i] = finished_sum<float, NeedsOf<Config>>(own, work.batch, m, n, sum_of(i),
                                                       scale_outside_sum(own.a, work.batch, m),
                                                       scale_outside_sum(own.b, work.batch, n));
        }
        write_evaluated<NeedsOf<Config>>(problem, work.batch, m, n, ys);
      }
    }
  }
};

}  // namespace fewbits::gemm
