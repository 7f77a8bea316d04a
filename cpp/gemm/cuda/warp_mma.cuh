// The tensor-core GEMM for sm_80 and later chips that have no wgmma: int8, fp8, bfloat16, float16.
//
// All threads copy the next stages in with cp.async; each warp then reads its share of a stage with
// ldmatrix and multiplies it with mma.sync, 16 rows by 8 columns by 32 bytes of K at a time. Both
// operands are K-major. Stages, scales, zero points and the epilogue are as in the Hopper kernel,
// and as there a kernel supplies the loaders and the Math.
#pragma once

#include "gemm/cuda/gatherer.cuh"
#include "gemm/cuda/store.cuh"

namespace fewbits::gemm {

// Before sm_89 the tensor cores have no fp8, and float16 holds every fp8 value. This gives two of
// the four codes in a word, the even or the odd ones.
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

template <class Config>
struct Tiles {
  uint8_t a[Config::kStageBytesA], b[Config::kStageBytesB];
};

// Copies stretch number `step`, of kLineBytes, from each of kLines lines to tile + place(line,
// byte). Zeros follow `end_byte`, and the memory must go on to the next multiple of 16 bytes.
template <class Config, int kLines, int kLineBytes, class Place>
FB_INLINE void copy_lines(const Matrix& values, const BatchIndex& batch, int32_t first_line,
                          int32_t end_line, int32_t step, int64_t end_byte, uint8_t* tile,
                          Place place) {
  constexpr int kPieces = kLineBytes / 16, kLinesAtOnce = Config::kThreads / kPieces;
  if (Config::kThreads % kPieces != 0 && threadIdx.x >= kLinesAtOnce * kPieces) return;
  const int byte = threadIdx.x % kPieces * 16;
  const uint32_t piece = step * kPieces + byte / 16, whole = end_byte >> 4;
  const int valid = piece < whole ? 16 : piece == whole ? static_cast<int>(end_byte) & 15 : 0;
  const uint8_t* first =
      values.data + (values.offset(batch, 0, 0) >> 3) + (valid ? piece : 0) * uint64_t{16};
  share_out<kLines, kLinesAtOnce>(threadIdx.x / kPieces, [&](int, int line) {
    ptx::copy_16_bytes(ptx::shared_address(tile) + place(line, byte),
                       first + lesser(first_line + line, end_line - 1) * (values.row.stride >> 3),
                       valid);
  });
}

// The operands of two instructions: 16 lines by 32 bytes.
template <int kLineBytes>
FB_INLINE void load_columns(uint32_t (&words)[4], const uint8_t* tile, int first_line, int byte) {
  const int lane = ptx::lane_index();
  const uint32_t at =
      swizzled<kLineBytes>(first_line + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
  ptx::load_matrices(words, ptx::shared_address(tile) + at);
}

// Copies a tile's lines of A, as panels of up to 128 bytes. A takes kPlanes times the room of K.
template <class Config, int kPlanes = 1>
struct LinesOfA {
  static constexpr int kLineBytes = lesser(Config::kTileK * Config::kElementBytes, 128);
  static constexpr int kPanelBytes = Config::kTileM * kLineBytes,
                       kPanels = Config::kStageBytesA / kPanelBytes;

  FB_INLINE LinesOfA(const Problem&, const Work&, int) {}

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                      Tiles<Config>& tiles) const {
    const int64_t bytes = int64_t{Config::kElementBytes} * problem.k;
    FB_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_lines<Config, Config::kTileM, kLineBytes>(
          problem.a.values, work.batch, work.first_m, work.end_m, step * kPanels + panel,
          kPlanes == 1 ? bytes : round_up(bytes, kLineBytes) * kPlanes,
          tiles.a + panel * kPanelBytes, swizzled<kLineBytes>);
    }
  }
};

template <class Config>
struct LinesOfB {
  static constexpr int kLineBytes = Config::kTileK * Config::kElementBytes;

  static FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                             Tiles<Config>& tiles) {
    copy_lines<Config, Config::kTileN, kLineBytes>(
        problem.b.values, work.batch, work.first_n, problem.n, step,
        int64_t{Config::kElementBytes} * problem.k, tiles.b, swizzled<kLineBytes>);
  }
};

// A warp's share of a tile is kParts blocks of 16 rows, by kColumns.
template <class Config>
struct WarpShare {
  static constexpr int kTileColumns = Config::kSwapped ? Config::kTileM : Config::kTileN;
  static constexpr int kColumns = kTileColumns / Config::kColumnWarps;
  static constexpr int kParts = Config::kTileM * Config::kTileN / kColumns / (Config::kThreads / 2);
};

template <class Config>
struct WarpMath : WarpShare<Config> {
  using WarpShare<Config>::kParts;
  using WarpShare<Config>::kColumns;
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;

  static FB_INLINE void prepare() {}
  static FB_INLINE void finish(const Problem&, Total (&)[kColumns / 2]) {}

  static FB_INLINE void multiply(const Tiles<Config>& tiles, const StageScales<Config>& scales,
                                 int first_row, int first_column,
                                 Total (&totals)[kParts][kColumns / 2]) {
    if constexpr (Config::kPromoted) {
      Sum sums[kParts][kColumns / 2] = {};
      add(tiles, first_row, first_column, sums);
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        scales.template read<kColumns>(first_row + part * 16, first_column)
            .promote(sums[part], totals[part]);
      }
    } else {
      add(tiles, first_row, first_column, totals);
    }
  }

 private:
  static constexpr int kLineBytes = Config::kTileK * Config::kElementBytes;

  static FB_INLINE void add(const Tiles<Config>& tiles, int first_row, int first_column,
                            Sum (&sums)[kParts][kColumns / 2]) {
    const int lane = ptx::lane_index();
    FB_UNROLL
    for (int byte = 0; byte < kLineBytes; byte += 32) {
      uint32_t a[kParts][4];
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const uint32_t at =
            swizzled<kLineBytes>(first_row + part * 16 + lane % 16, byte + lane / 16 * 16);
        ptx::load_matrices(a[part], ptx::shared_address(tiles.a) + at);
      }
      FB_UNROLL
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t b[4];
        load_columns<kLineBytes>(b, tiles.b, first_column + column, byte);
        FB_UNROLL
        for (int index = 0; index < 2 * kParts; ++index) {
          const int part = index / 2, half = index % 2;
          issue_mma<Config>(&sums[part][column / 2 + 4 * half], a[part], &b[2 * half]);
        }
      }
    }
  }
};

template <class Config, class LoaderOfA, class LoaderOfB, class Math>
class WarpMma {
 public:
  static FB_INLINE void run(const Problem& problem, void* workspace) {
    extern __shared__ __align__(1024) uint8_t memory[];
    Shared& shared = *reinterpret_cast<Shared*>(memory);
    const int warp = ptx::warp_index();
    const int first_row = warp / Config::kColumnWarps * kParts * 16;
    const int first_column = warp % Config::kColumnWarps * kColumns;
    Work work;
    // The grid has a block for every tile.
    if (!Schedule<Config>().next(problem, work)) return;

    LoaderOfA a(problem, work, warp);
    // Past the last step it commits an empty group, which keeps the count of pending groups even.
    const auto load = [&](int32_t step, int stage) __attribute__((always_inline)) {
      if (step < work.end_step) {
        a.load(problem, work, step, shared.stages[stage]);
        LoaderOfB::load(problem, work, step, shared.stages[stage]);
      }
      ptx::commit_copies();
    };
    for (int stage = 0; stage < kStages - 1; ++stage) load(work.first_step + stage, stage);
    typename Config::Scales::template Carrier<kThreads> scales;
    scales.fetch(problem, work, work.first_step, threadIdx.x);
    shared.terms.template load<kThreads>(problem, work, threadIdx.x);
    Math::prepare();
    if constexpr (Config::kTableBytes > 0) __syncthreads();
    LineSums<Config, kThreads> line_sums;
    typename Config::Total totals[kParts][kColumns / 2] = {};
#pragma unroll 1
    for (int32_t step = work.first_step, stage = 0; step < work.end_step; ++step) {
      scales.store(shared.scales[stage], step, threadIdx.x);
      ptx::wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step + 1 < work.end_step) scales.fetch(problem, work, step + 1, threadIdx.x);
      load(step + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
      line_sums.add(shared.stages[stage].a, shared.stages[stage].b, threadIdx.x);
      Math::multiply(shared.stages[stage], shared.scales[stage], first_row, first_column, totals);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    line_sums.store(shared.terms, threadIdx.x);
    __syncthreads();

    // The stages are free now, and serve as the slots.
    Store<Config> store(memory + warp * kSlotBytes<Config>, workspace, nullptr);
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      Math::finish(problem, totals[part]);
      shared.terms.centre(problem, work, first_row + part * 16, first_column, totals[part]);
      store.fragment(problem, work, shared.terms, first_row + part * 16, first_column,
                     totals[part]);
    }
  }

 private:
  static constexpr int kStages = Config::kStages, kThreads = Config::kThreads;
  static constexpr int kParts = Math::kParts, kColumns = Math::kColumns;

  struct Shared {
    union {
      Tiles<Config> stages[kStages];
      uint8_t slots[kThreads / 32 * kSlotBytes<Config>];
    };
    Terms<Config> terms;
    typename Config::Scales scales[kStages];
  };
  static_assert(sizeof(Shared) + Config::kTableBytes <= Config::kSharedBytes,
                "the plan miscounted shared memory");
};

}  // namespace fewbits::gemm
