// The Hopper GEMM for operands that the tensor cores read as they are: int8, fp8, bfloat16,
// float16.
//
// A stage holds 64 or 128 bytes of K for every line of the tile. One wgmma multiplies 64 rows by up
// to 256 columns over 32 bytes of K. At large M the tensor cores bound the speed. At small M memory
// does, and the operands are swapped, so that B's lines are the 64 rows and few columns are wasted.
#pragma once

#include "gemm/cuda/pipeline.cuh"

namespace fewbits::gemm {

// How one operand's tile lies in a stage. K-major, it is kLines swizzled lines of kTileK elements.
// Otherwise (16-bit types only) it is panels of 64 lines, each kTileK swizzled rows of 128 bytes.
template <class Config, int kLines, bool kAlongK>
struct TileLayout {
  static constexpr int kLineBytes = Config::kTileK * Config::kElementBytes;
  static constexpr int kPanelBytes = 64 * kLineBytes;
  static constexpr int kSwizzleBytes = kAlongK ? kLineBytes : 128;

  // kSharers blocks need this tile. Each loads one share of it for all of them.
  template <int kSharers, class Copy>
  static FB_INLINE void for_each_box(int share, int32_t first_line, int32_t step, Copy copy) {
    const int32_t first_k = step * Config::kTileK;
    if constexpr (kAlongK) {
      const int line = share * (kLines / kSharers);
      copy(line * kLineBytes, first_k, first_line + line);
    } else {
      const int k = share * (Config::kTileK / kSharers);
      FB_UNROLL
      for (int panel = 0; panel < kLines / 64; ++panel) {
        copy(panel * kPanelBytes + k * 128, first_line + panel * 64, first_k + k);
      }
    }
  }

  // Bits 0-13: the address; 16-29: from panel to panel; 32-45: from 8 rows to the next 8 (all in
  // units of 16 bytes); 62-63: the swizzle. `turn` counts 32 bytes of K.
  static FB_INLINE uint64_t descriptor(const uint8_t* tile, int first_line, int turn) {
    constexpr uint32_t kHigh = 8 * kSwizzleBytes / 16 | (kSwizzleBytes == 128 ? 1u : 2u) << 30;
    constexpr uint32_t kLeading = (kAlongK ? 1 : kPanelBytes / 16) << 16;
    // In a cluster the upper bits of an address name the block.
    const uint32_t base = (ptx::shared_address(tile) & 0x3ffff) / 16 + kLeading;
    const uint32_t low = base + first_line * (kLineBytes / 16) + turn * (kAlongK ? 2 : 128);
    return uint64_t{kHigh} << 32 | low;
  }
};

template <class Config>
using LayoutA = TileLayout<Config, Config::kTileM, Config::kAlongKA>;
template <class Config>
using LayoutB = TileLayout<Config, Config::kTileN, Config::kAlongKB>;

// The copy engine shifts only forwards, so a filter that runs backwards starts at its last tap.
FB_INLINE ptx::PatchPlace place_of_patches(const Gather& gather, int32_t first_pixel,
                                           int32_t first_element) {
  const Pixel pixel = gather.pixel(first_pixel);
  const PatchElement element = gather.patch_element(first_element);
  ptx::PatchPlace place{{element.channel, 0, 0, 0, pixel.image}};
  FB_UNROLL
  for (int i = 0; i < kSpatialAxes; ++i) {
    const GatherAxis& axis = gather.axes[i];
    const int32_t back = lesser((axis.taps - 1) * axis.tap_step, 0);
    place.at[kSpatialAxes - i] = pixel.position[i] * axis.step + axis.origin + back;
    place.shifts[kSpatialAxes - 1 - i] = element.tap[i] * axis.tap_step - back;
  }
  return place;
}

template <class Config, class OfA = LayoutA<Config>, class OfB = LayoutB<Config>>
struct MatrixLoader {
  static constexpr int kClusterM = Config::kClusterM, kClusterN = Config::kClusterN;

  static constexpr bool kLoadsA = !Config::kGatherers || kGathered<Config> != Gathered::kA;
  static constexpr bool kLoadsB = !Config::kGatherers || kGathered<Config> != Gathered::kB;

  const ptx::TensorMap &a_map, &b_map;

  FB_INLINE void prefetch_maps() const { ptx::prefetch_map(a_map), ptx::prefetch_map(b_map); }

  // Only B: the kernel ahead has often just written A.
  FB_INLINE void prefetch(const Problem& problem, const Work& work, int32_t step) const {
    if (work.first_m >= kClusterM * Config::kTileM) return;
    OfB::template for_each_box<kClusterM>(
        rank_m(), work.first_n, step, [&](int, int32_t inner, int32_t outer) {
          if constexpr (kGathered<Config> != Gathered::kB)
            ptx::prefetch_box(b_map, place<Gathered::kB>(problem, work, inner, outer));
        });
  }

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step, Stage<Config>& stage,
                      ptx::Barrier& full) const {
    full.arrive_expecting(kLoadsA * sizeof stage.a + kLoadsB * sizeof stage.b);
    constexpr uint32_t kFirstColumn = (1 << kClusterM) - 1;
    constexpr uint32_t kFirstRow = ((1 << kClusterM * kClusterN) - 1) / kFirstColumn;
    OfB::template for_each_box<kClusterM>(
        rank_m(), work.first_n, step, [&](int offset, int32_t inner, int32_t outer) {
          if constexpr (!kLoadsB) return;
          ptx::load_box<(kClusterM > 1)>(ptx::shared_address(stage.b) + offset, b_map,
                                         place<Gathered::kB>(problem, work, inner, outer), full,
                                         kFirstColumn << rank_n() * kClusterM);
        });
    OfA::template for_each_box<kClusterN>(
        rank_n(), work.first_m, step, [&](int offset, int32_t inner, int32_t outer) {
          if constexpr (!kLoadsA) return;
          ptx::load_box<(kClusterN > 1)>(ptx::shared_address(stage.a) + offset, a_map,
                                         place<Gathered::kA>(problem, work, inner, outer), full,
                                         kFirstRow << rank_m());
        });
  }

 private:
  static FB_INLINE int rank_m() { return Schedule<Config>::rank() % kClusterM; }
  static FB_INLINE int rank_n() { return Schedule<Config>::rank() / kClusterM % kClusterN; }

  template <Gathered kOperand>
  static FB_INLINE auto place(const Problem& problem, const Work& work, int32_t inner,
                              int32_t outer) {
    if constexpr (kOperand == kGathered<Config>) {
      return place_of_patches(problem.gather, outer, inner);
    } else {
      const Operand& operand = kOperand == Gathered::kA ? problem.a : problem.b;
      return place_of<Config::kMapRank>(operand.values, work.batch, inner, outer);
    }
  }
};

// A consumer's share of a tile is kParts blocks of 64 rows, by all the columns.
template <class Config>
struct SharedMath {
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  static constexpr int kColumns = Config::kSwapped ? Config::kTileM : Config::kTileN;
  static constexpr int kParts =
      Config::kTileM * Config::kTileN / kColumns / 64 / Config::kConsumers;

  static FB_INLINE void prepare() {}

  static FB_INLINE void multiply(const Problem&, Ring<Config>& ring, int32_t steps, int group_row,
                                 int warp_row, Total (&totals)[kParts][kColumns / 2]) {
    if constexpr (Config::kPromoted) {
      multiply_promoting(ring, steps, group_row, warp_row, totals);
    } else {
      multiply_in_place(ring, steps, group_row, totals);
    }
  }

 private:
  static constexpr int kTurns = Config::kTileK * Config::kElementBytes / 32;
  static constexpr int kWidth = Config::kInstructionColumns;

  static FB_INLINE void issue(const Stage<Config>& stage, int row, int column, int turn, bool add,
                              Sum (&sums)[kWidth / 2]) {
    const auto a = LayoutA<Config>::descriptor(stage.a, Config::kSwapped ? column : row, turn);
    const auto b = LayoutB<Config>::descriptor(stage.b, Config::kSwapped ? row : column, turn);
    Config::wgmma(sums, Config::kSwapped ? b : a, Config::kSwapped ? a : b, add);
  }

  // One stage's instructions are always queued behind those of the stage before.
  static FB_INLINE void multiply_in_place(Ring<Config>& ring, int32_t steps, int group_row,
                                          Sum (&sums)[kParts][kWidth / 2]) {
#if __CUDACC_VER_MAJOR__ < 13
    // The first instruction ignores the sums, but if they are undefined then this ptxas serialises
    // every wgmma (C7515). Later ones are spared the 4% that it costs an H200 where K is 128.
    FB_UNROLL
    for (int index = 0; index < kParts * kWidth / 2; ++index) {
      sums[index % kParts][index / kParts] = 0;
    }
#endif
    Ring<Config> previous = ring;
    int32_t step = 0;
#pragma unroll 1
    do {
      ring.wait_until_full();
      ptx::wgmma_fence();
      FB_UNROLL
      for (int index = 0; index < kTurns * kParts; ++index) {
        const int turn = index / kParts, part = index % kParts;
        issue(ring.stage(), group_row + part * 64, 0, turn, turn > 0 || step > 0, sums[part]);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (step > 0) previous.release();
      previous = ring;
      ring.advance();
    } while (++step < steps);
    ptx::wgmma_wait<0>();
    previous.release();
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) ptx::hold(sums[part]);
  }

  // While one consumer promotes a piece, the other keeps the tensor cores busy.
  static FB_INLINE void multiply_promoting(Ring<Config>& ring, int32_t steps, int group_row,
                                           int warp_row, float (&totals)[kParts][kColumns / 2]) {
    constexpr int kPieces = kParts * kColumns / kWidth;
    constexpr bool kScaled = StageScales<Config>::kAny;
    FB_UNROLL
    for (int index = 0; index < kParts * kColumns / 2; ++index) {
      totals[index % kParts][index / kParts] = 0;
    }
#pragma unroll 1
    for (int32_t step = 0; step < steps; ++step, ring.advance()) {
      ring.wait_until_full();
      FB_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const int part = piece % kParts, row = group_row + part * 64;
        const int column = piece / kParts * kWidth;
        Sum sums[kWidth / 2];
        ptx::wgmma_fence();
        FB_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          issue(ring.stage(), row, column, turn, turn > 0, sums);
        }
        ptx::wgmma_commit();
        // Read while the tensor cores work, which also frees the stage sooner.
        const auto scales = ring.scales().template read<kWidth>(row + warp_row, column);
        ptx::wgmma_wait<0>();
        if (piece == kPieces - 1) {
          if constexpr (kScaled) __syncwarp();
          ring.release();
        }
        ptx::hold(sums);
        scales.promote(sums, &totals[part][column / 2]);
      }
    }
  }
};

}  // namespace fewbits::gemm
