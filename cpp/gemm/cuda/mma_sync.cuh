// The tensor-core GEMM for sm_80 and later chips that have no wgmma. This file has its main loop,
// and the loaders and the math for int8, fp8, bfloat16, float16 and tf32.
//
// Layouts: both operands are K-major, in rows that are aligned to 16 bytes, and A may be gathered.
//          Or else both lie across K (across_k.cuh), and B may be gathered.
// Tile:    16 x 64 to 128 x 256, with 32 to 128 bytes of K, and a block for each tile. All threads
//          copy the next stages in with cp.async. Each warp then reads its share of a stage with
//          ldmatrix, and multiplies 16 rows by 8 columns by 32 bytes of K at a time.
// Speed:   memory is the limit at small M. At large M, the tensor cores and ldmatrix are.
//
// Scales, zero points and the epilogue work as they do in Hopper's kernel.
#pragma once

#include "gemm/cuda/block_scales.cuh"
#include "gemm/cuda/group_edges.cuh"
#include "gemm/cuda/partial_sums.cuh"
#include "gemm/cuda/patches.cuh"
#include "gemm/cuda/store.cuh"
#include "gemm/cuda/tile_epilogue.cuh"

namespace fewbits::gemm {

// Before sm_89 the tensor cores have no fp8, and float16 holds every fp8 value. This converts two
// of the four codes in a word: the even ones or the odd ones.
template <bool kE4m3>
FB_INLINE uint32_t widen_fp8(uint32_t codes, int odd) {
  const uint32_t high = (odd ? codes : codes << 8) & 0xff00ff00;
  if constexpr (!kE4m3) return high;
  const uint32_t size = high >> 1 & 0x3f803f80;
  const uint32_t nan = (size + 0x00800080) & 0x40004000;
  uint32_t pair;
  // 256 makes up the difference of the biases.
  asm("mul.f16x2 %0, %1, %2;"
      : "=r"(pair)
      : "r"(size | nan | (high & 0x80008000)), "r"(0x5c005c00));
  return pair;
}

template <class Config>
FB_INLINE void issue_mma(typename Config::Sum* sums, const uint32_t* a, const uint32_t* b) {
  if constexpr (Config::kWidenedFp8) {
    // A sum takes its terms in any order, so long as both operands agree on it.
    FB_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      uint32_t wide_a[4], wide_b[2];
      for (int i = 0; i < 4; ++i) wide_a[i] = widen_fp8<Config::kE4m3A>(a[i], odd);
      for (int i = 0; i < 2; ++i) wide_b[i] = widen_fp8<Config::kE4m3B>(b[i], odd);
      Config::mma(sums, wide_a, wide_b);
    }
  } else {
    Config::mma(sums, a, b);
  }
}

// Copies a tile's rows of one operand, kRowBytes of each at a time. Rows are whole vectors of 16
// bytes, and zeros take the place of what lies outside the operand.
template <class Config, bool kIsA, int kRowBytes>
class RowCopier {
 public:
  FB_INLINE RowCopier(const Problem& problem, const Work& work) {
    const Matrix& values = kIsA ? problem.a.values : problem.b.values;
    const TilePlace<Config, kIsA> from(problem, work);
    const int32_t row = from.first_row + own_row();
    first_ = values.data + (values.offset(from.batch, row, 0) >> 3) + own_byte();
    rows_left_ = from.end_row - row;
    parts_ = ceil_div<int64_t>(from.row_bytes(problem) - own_byte(), kRowBytes);
  }

  // Copies the rows' `part`-th kRowBytes to tile + place(row, byte), or zeros unless `is_wanted`.
  template <class Place>
  FB_INLINE void copy(const Problem& problem, int32_t part, bool is_wanted, uint8_t* tile,
                      Place place) const {
    if (Config::kThreads % kVectors != 0 && own_row() >= kRowsAtOnce) return;
    const int64_t pass_bytes =
        ((kIsA ? problem.a : problem.b).values.row.stride >> 3) * kRowsAtOnce;
    const int32_t rows_left = is_wanted && part < parts_ ? rows_left_ : 0;
    const uint8_t* from = first_ + int64_t{part} * kRowBytes;
    share_out<kIsA ? Config::kTileM : Config::kTileN, kRowsAtOnce>(
        own_row(), [&](int pass, int row) {
          ptx::copy_16_bytes(ptx::shared_address(tile) + place(row, own_byte()), from,
                             pass * kRowsAtOnce < rows_left ? 16 : 0);
          from += pass_bytes;
        });
  }

 private:
  static constexpr int kVectors = kRowBytes / 16, kRowsAtOnce = Config::kThreads / kVectors;

  static FB_INLINE int own_row() { return threadIdx.x / kVectors; }
  static FB_INLINE int own_byte() { return threadIdx.x % kVectors * 16; }

  const uint8_t* first_;
  int32_t rows_left_, parts_;
};

// Loads the column operands of two instructions, which are 16 rows of a tile by 32 bytes.
template <int kRowBytes>
FB_INLINE void load_columns(uint32_t (&words)[4], const uint8_t* tile, int first_row, int byte) {
  const int lane = ptx::lane_index();
  const uint32_t at =
      swizzled<kRowBytes>(first_row + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
  ptx::load_matrices(words, ptx::shared_address(tile) + at);
}

// Copies a tile's rows of A, as panels of up to 128 bytes.
template <class Config>
class LoaderOfA {
 public:
  FB_INLINE LoaderOfA(const Problem& problem, const Work& work, int) : copier_(problem, work) {}

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                      typename Config::Stage& stage) const {
    const int32_t first = TilePlace<Config, true>::tile_of(problem, step) * kPanels;
    FB_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      copier_.copy(problem, first + panel, step < work.end_step, stage.a + panel * kPanelBytes,
                   swizzled<kRowBytes>);
    }
  }

 private:
  static constexpr int kRowBytes = lesser(Config::kTileK * Config::kElementBytes, 128);
  static constexpr int kPanelBytes = Config::kTileM * kRowBytes,
                       kPanels = sizeof(Config::Stage::a) / kPanelBytes;

  RowCopier<Config, true, kRowBytes> copier_;
};

// `Rows` says how long a row of B is in a stage, and where its bytes lie.
template <class Config, class Rows>
class LoaderOfB {
 public:
  FB_INLINE LoaderOfB(const Problem& problem, const Work& work, int) : copier_(problem, work) {}

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                      typename Config::Stage& stage) const {
    copier_.copy(problem, TilePlace<Config, false>::tile_of(problem, step), step < work.end_step,
                 stage.b, Rows::place);
  }

 private:
  RowCopier<Config, false, Rows::kBytes> copier_;
};

template <class Config>
struct PlainRows {
  static constexpr int kBytes = Config::kTileK * Config::kElementBytes;

  static FB_INLINE uint32_t place(uint32_t row, uint32_t byte) {
    return swizzled<kBytes>(row, byte);
  }
};

// A warp's share of a tile is kRowBlocks blocks of 16 rows, by kColumns.
template <class Config>
struct WarpShare {
  static constexpr int kTileColumns = Config::kSwapped ? Config::kTileM : Config::kTileN;
  static constexpr int kColumns = kTileColumns / Config::kColumnWarps;
  static constexpr int kRowBlocks =
      Config::kTileM * Config::kTileN / kColumns / (Config::kThreads / 2);
};

template <class Config>
struct PlainWarpMath : WarpShare<Config> {
  using WarpShare<Config>::kRowBlocks;
  using WarpShare<Config>::kColumns;
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  using Scales = BlockScales<Config>;
  using RowsOfB = PlainRows<Config>;
  static constexpr bool kHasTables = false;

  static FB_INLINE void prepare() {}
  static FB_INLINE void finish(const Problem&, Total (&totals)[kColumns / 2]) {
    if constexpr (Config::kAcrossK && Config::kElementBytes == 1) unshuffle(totals);
  }

  // It calls `meanwhile` once the tensor cores have work.
  template <class Meanwhile>
  static FB_INLINE void multiply(const typename Config::Stage& stage,
                                 const typename Config::StageScales& scales, float weight,
                                 int first_row, int first_column,
                                 Total (&totals)[kRowBlocks][kColumns / 2], Meanwhile meanwhile) {
    if constexpr (Config::kPromoted) {
      Sum sums[kRowBlocks][kColumns / 2] = {};
      add(stage, first_row, first_column, sums, meanwhile);
      FB_UNROLL
      for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
        Scales::template read<kColumns>(scales, first_row + row_block * 16, first_column)
            .promote(sums[row_block], weight, totals[row_block]);
      }
    } else {
      add(stage, first_row, first_column, totals, meanwhile);
    }
  }

 private:
  static constexpr int kRowBytes = Config::kTileK * Config::kElementBytes;

  template <class Meanwhile>
  static FB_INLINE void add(const typename Config::Stage& stage, int first_row, int first_column,
                            Sum (&sums)[kRowBlocks][kColumns / 2], Meanwhile meanwhile) {
    const int lane = ptx::lane_index();
    FB_UNROLL
    for (int byte = 0; byte < kRowBytes; byte += 32) {
      uint32_t a[kRowBlocks][4];
      FB_UNROLL
      for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
        const int row = first_row + row_block * 16;
        if constexpr (Config::kAcrossK) {
          AcrossK<Config, true>::load_fragments(a[row_block], stage.a, row, byte);
        } else {
          const uint32_t at = swizzled<kRowBytes>(row + lane % 16, byte + lane / 16 * 16);
          ptx::load_matrices(a[row_block], ptx::shared_address(stage.a) + at);
        }
      }
      FB_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t b[4];
        if constexpr (Config::kAcrossK) {
          AcrossK<Config, false>::load_fragments(b, stage.b, first_column + column, byte);
        } else {
          load_columns<kRowBytes>(b, stage.b, first_column + column, byte);
        }
        FB_UNROLL
        for (int index = 0; index < 2 * kRowBlocks; ++index) {
          const int row_block = index / 2, half = index % 2;
          issue_mma<Config>(&sums[row_block][column / 2 + 4 * half], a[row_block], &b[2 * half]);
        }
      }
      if (byte == 0) meanwhile();
    }
  }
};

template <class Config, class ALoader, class BLoader, class Math>
class MmaSync {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    start_after_previous_kernel<Config>();
    if constexpr (kStashes) {
      if (blockIdx.x == 0 && threadIdx.x == 0) {
        TileEpilogue<Config, kThreads>::store_global_scales(problem);
      }
    }
    // Except under stream-K, the grid has a block for every tile.
    Schedule<Config> schedule(problem);
    Work work;
#pragma unroll 1
    for (int turn = 0; (turn < Config::kProductsInTurn || schedule.is_streamed(problem)) &&
                       schedule.next(problem, work);
         ++turn) {
      if (turn > 0) __syncthreads();
      run_tile(problem_of<Config>(problem, work), work, workspace);
    }
  }

 private:
  static constexpr int kStages = Config::kStages, kThreads = Config::kThreads;
  static constexpr int kRowBlocks = Math::kRowBlocks, kColumns = Math::kColumns;
  static constexpr bool kStashes = Config::kStorePath == StorePath::kStash;

  static FB_INLINE void run_tile(const Problem& problem, const Work& work, void* workspace) {
    extern __shared__ __align__(1024) uint8_t memory[];
    auto& shared = *reinterpret_cast<typename Config::SharedMemory*>(memory);
    auto& stages = shared.reused.stages;
    const EpilogueOperands<Config> operands(shared.operands);
    const int warp = ptx::warp_index();
    const int first_row = warp / Config::kColumnWarps * kRowBlocks * 16;
    const int first_column = warp % Config::kColumnWarps * kColumns;
    ALoader a(problem, work, warp);
    BLoader b(problem, work, warp);
    // The steps of a phase lie anywhere along K.
    LoadedSteps<Config> steps(work.phase);
    Work loaded = work;
    if constexpr (Config::kPhased) loaded.end_step = problem.k;
    // Past the last step it copies zeros, since a branch would keep the copies and the math apart.
    const auto load = [&](int32_t step, int stage) __attribute__((always_inline)) {
      if (kGathered<Config> == Gathered::kNone || step < work.end_step) {
        const int32_t taken = steps.take(problem.gather, step);
        a.load(problem, loaded, taken, stages[stage]);
        b.load(problem, loaded, taken, stages[stage]);
      }
      ptx::commit_copies();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) load(work.first_step + stage, stage);
    typename Math::Scales::template Fetcher<kThreads> scales;
    scales.fetch(problem, work, work.first_step, threadIdx.x);
    operands.template load<kThreads>(problem, work, threadIdx.x);
    Math::prepare();
    if constexpr (Math::kHasTables) __syncthreads();
    RowSums<Config, kThreads> row_sums;
    typename Config::Total totals[kRowBlocks][kColumns / 2] = {};
#pragma unroll 1
    for (int32_t step = work.first_step, stage = 0; step < work.end_step; ++step) {
      scales.store(shared.scales[stage], step, threadIdx.x);
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step + 1 < work.end_step) scales.fetch(problem, work, step + 1, threadIdx.x);
      if constexpr (Config::kGroupedAlongK) {
        if (const GroupEdges<Config, kThreads> edges(work, step); edges.cut_the_step()) {
          edges.template clear<Config::kTileM, true>(stages[stage].a, threadIdx.x);
          edges.template clear<Config::kTileN, true>(stages[stage].b, threadIdx.x);
          __syncthreads();
        }
      }
      row_sums.add(stages[stage].a, stages[stage].b, threadIdx.x);
      Math::multiply(stages[stage], shared.scales[stage], weight_of_step<Config>(problem, step),
                     first_row, first_column, totals, [&]() __attribute__((always_inline)) {
                       load(step + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
                     });
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    clear_if_empty<Config>(work, totals);
    row_sums.store(shared.operands, threadIdx.x);
    ptx::wait_for_copies<0>();
    __syncthreads();

    FB_UNROLL
    for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
      Math::finish(problem, totals[row_block]);
      operands.subtract_zero_points(problem, work, first_row + row_block * 16, first_column,
                                    totals[row_block]);
    }
    if (Schedule<Config>::is_streamed(problem)) {
      const auto sums = quads_of(totals);
      const Received received =
          StreamedSums<Config, kThreads / 32>::exchange(work, workspace, warp, sums);
      if (!received.finishes) return;
      sums.add(received);
    }

    // The stages are free now, and serve as the slots or the stash.
    Store<Config> store(shared.reused.slots + warp * Config::kSlotBytes, workspace, nullptr);
    const Stash<Config> stash(shared.reused.stash);
    FB_UNROLL
    for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
      const int row = first_row + row_block * 16;
      if constexpr (kStashes) {
        stash.put(row, first_column, totals[row_block]);
      } else {
        store.fragment(problem, work, operands, row, first_column, totals[row_block]);
      }
    }
    if constexpr (kStashes) {
      __syncthreads();
      TileEpilogue<Config, kThreads>(workspace, threadIdx.x).run(problem, work, [] {}, stash);
    }
  }
};

}  // namespace fewbits::gemm
