// Hopper's GEMM for operands that the tensor cores read as they are (int8, fp8, bfloat16, float16
// and tf32), on the main loop of pipeline.cuh.
//
// Layouts: both operands are K-major, but 16-bit ones may also lie along M or N. One of them may be
//          a convolution's patches.
// Tile:    up to 128 x 256 or 256 x 128, with 32 to 128 bytes of K. One wgmma multiplies 64 rows by
//          up to 256 columns over one MMA step, which is 32 bytes of K.
// Speed:   the tensor cores are the limit at large M, and memory at small M. There the operands are
//          swapped, so that B takes the 64 rows and few of the instruction's columns are wasted.
#pragma once

#include "gemm/cuda/block_scales.cuh"
#include "gemm/cuda/pipeline.cuh"

namespace fewbits::gemm {

// Describes one operand's tile in a stage. If it is K-major, it is kRows swizzled rows of kTileK
// elements. Otherwise it is transposed in panels of 64, each kTileK swizzled rows of 128 bytes.
template <class Config, int kRows, bool kAlongK>
struct TileLayout {
  static constexpr int kRowBytes = Config::kTileK * Config::kElementBytes;
  static constexpr int kPanelBytes = 64 * kRowBytes;
  static constexpr int kSwizzleBytes = kAlongK ? kRowBytes : 128;

  // kSharers blocks need this tile. Each loads one share of it for all of them.
  template <int kSharers, class Copy>
  static FB_INLINE void for_each_box(int share, int32_t first_row, int32_t step, Copy copy) {
    const int32_t first_k = step * Config::kTileK;
    if constexpr (kAlongK) {
      const int row = share * (kRows / kSharers);
      copy(row * kRowBytes, first_k, first_row + row);
    } else {
      const int k = share * (Config::kTileK / kSharers);
      FB_UNROLL
      for (int panel = 0; panel < kRows / 64; ++panel) {
        copy(panel * kPanelBytes + k * 128, first_row + panel * 64, first_k + k);
      }
    }
  }

  // Returns wgmma's matrix descriptor. Bits 0-13 are the address, bits 16-29 the stride from panel
  // to panel, and bits 32-45 that from 8 rows to the next 8, all in units of 16 bytes. Bits 62-63
  // name the swizzle.
  static FB_INLINE uint64_t descriptor(const uint8_t* tile, int first_row, int mma_step) {
    constexpr uint32_t kMode = kSwizzleBytes == 128 ? 1 : kSwizzleBytes == 64 ? 2 : 3;
    constexpr uint32_t kHigh = 8 * kSwizzleBytes / 16 | kMode << 30;
    constexpr uint32_t kLeading = (kAlongK ? 1 : kPanelBytes / 16) << 16;
    // In a cluster the upper bits of an address name the block.
    const uint32_t base = (ptx::shared_address(tile) & 0x3ffff) / 16 + kLeading;
    const uint32_t low = base + first_row * (kRowBytes / 16) + mma_step * (kAlongK ? 2 : 128);
    return uint64_t{kHigh} << 32 | low;
  }
};

template <class Config>
using LayoutA = TileLayout<Config, Config::kTileM, Config::kAlongKA>;
template <class Config>
using LayoutB = TileLayout<Config, Config::kTileN, Config::kAlongKB>;

// TMA's im2col offsets go only forwards, so a filter that runs backwards starts at its last tap.
FB_INLINE ptx::Im2colCoord im2col_coord(const Gather& gather, int32_t first_pixel,
                                        int32_t first_element) {
  const Pixel pixel = gather.pixel(first_pixel);
  const PatchElement element = gather.patch_element(first_element);
  ptx::Im2colCoord coord{{element.channel, 0, 0, 0, pixel.image}};
  FB_UNROLL
  for (int i = 0; i < kSpatialAxes; ++i) {
    const GatherAxis& axis = gather.axes[i];
    const int32_t back = lesser((axis.taps - 1) * axis.tap_step, 0);
    coord.at[kSpatialAxes - i] = pixel.position[i] * axis.step + axis.origin + back;
    coord.shifts[kSpatialAxes - 1 - i] = element.tap[i] * axis.tap_step - back;
  }
  return coord;
}

template <class Config, class OfA = LayoutA<Config>, class OfB = LayoutB<Config>>
struct TmaLoader {
  static constexpr int kClusterM = Config::kClusterM, kClusterN = Config::kClusterN;

  static constexpr bool kLoadsA = !Config::kHasGatherWarps || kGathered<Config> != Gathered::kA;
  static constexpr bool kLoadsB = !Config::kHasGatherWarps || kGathered<Config> != Gathered::kB;

  const ptx::TensorMap& a_map;
  const ptx::TensorMap* b_maps;  // Each sibling has one.

  FB_INLINE void prefetch_maps() const {
    ptx::prefetch_map(a_map);
    for (int i = 0; i < greater(kSiblings<Config>, 1); ++i) ptx::prefetch_map(b_maps[i]);
  }

  // Prefetches only B, since the previous kernel has often just written A.
  FB_INLINE void prefetch(const Problem& problem, const Work& work, int32_t step) const {
    if (Config::kStagedB || work.first_m >= kClusterM * Config::kTileM) return;
    OfB::template for_each_box<kClusterM>(rank_m(), work.first_n, PlaceOfB::tile_of(problem, step),
                                          [&](int, int32_t inner, int32_t outer) {
                                            if constexpr (kGathered<Config> != Gathered::kB)
                                              ptx::prefetch_box(
                                                  b_maps[work.sibling],
                                                  coord<Gathered::kB>(problem, work, inner, outer));
                                          });
  }

  FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                      typename Config::Stage& stage, ptx::Barrier& full) const {
    full.arrive_expecting(kLoadsA * sizeof stage.a + kLoadsB * sizeof stage.b);
    constexpr uint32_t kFirstColumn = (1 << kClusterM) - 1;
    constexpr uint32_t kFirstRow = ((1 << kClusterM * kClusterN) - 1) / kFirstColumn;
    OfB::template for_each_box<kClusterM>(
        rank_m(), PlaceOfB(problem, work).first_row, PlaceOfB::tile_of(problem, step),
        [&](int offset, int32_t inner, int32_t outer) {
          if constexpr (!kLoadsB) return;
          ptx::load_box<(kClusterM > 1)>(ptx::shared_address(stage.b) + offset,
                                         b_maps[work.sibling],
                                         coord<Gathered::kB>(problem, work, inner, outer), full,
                                         kFirstColumn << rank_n() * kClusterM);
        });
    OfA::template for_each_box<kClusterN>(
        rank_n(), PlaceOfA(problem, work).first_row, PlaceOfA::tile_of(problem, step),
        [&](int offset, int32_t inner, int32_t outer) {
          if constexpr (!kLoadsA) return;
          ptx::load_box<(kClusterN > 1)>(ptx::shared_address(stage.a) + offset, a_map,
                                         coord<Gathered::kA>(problem, work, inner, outer), full,
                                         kFirstRow << rank_m());
        });
  }

 private:
  using PlaceOfA = TilePlace<Config, true>;
  using PlaceOfB = TilePlace<Config, false>;

  static FB_INLINE int rank_m() { return Schedule<Config>::rank_m(); }
  static FB_INLINE int rank_n() { return Schedule<Config>::rank_n(); }

  template <Gathered kOperand>
  static FB_INLINE auto coord(const Problem& problem, const Work& work, int32_t inner,
                              int32_t outer) {
    if constexpr (kOperand == kGathered<Config> && Config::kPhased) {
      return Phases<Config>(work.phase)
          .template im2col_coord<ptx::Im2colCoord>(problem.gather, outer, work.end_m, inner);
    } else if constexpr (kOperand == kGathered<Config>) {
      return im2col_coord(problem.gather, outer, inner);
    } else if constexpr (Config::kBHasTaps) {
      const Gather& gather = problem.gather;
      const int32_t filter = Gather::take_digit(outer, gather.channels, gather.inverse_of_channels);
      return ptx::BoxCoord<2>{{outer * problem.n + inner, filter}};
    } else {
      const Operand& operand = kOperand == Gathered::kA ? problem.a : problem.b;
      const TilePlace<Config, kOperand == Gathered::kA> place(problem, work);
      return box_coord<Config::kMapRank>(operand.values, place.batch, inner, outer);
    }
  }
};

// A consumer's share of a tile is kRowBlocks blocks of 64 rows, by all the columns.
template <class Config>
struct PlainMath {
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  using Scales = BlockScales<Config>;
  static constexpr int kColumns = Config::kSwapped ? Config::kTileM : Config::kTileN;
  static constexpr int kRowBlocks =
      Config::kTileM * Config::kTileN / kColumns / 64 / Config::kConsumers;

  static FB_INLINE void prepare() {}

  static FB_INLINE void multiply(const Problem& problem, Ring<Config>& ring, const Work& work,
                                 int group_row, int warp_row,
                                 Total (&totals)[kRowBlocks][kColumns / 2]) {
    if constexpr (Config::kPromoted) {
      multiply_promoting(problem, ring, work, group_row, warp_row, totals);
    } else {
      multiply_in_place(ring, work, group_row, totals);
    }
  }

 private:
  static constexpr int kMmaSteps = Config::kTileK * Config::kElementBytes / 32;
  static constexpr int kWidth = Config::kInstructionColumns;

  static FB_INLINE void issue(const typename Config::Stage& stage, int row, int column,
                              int mma_step, bool add, Sum (&sums)[kWidth / 2]) {
    const auto a = LayoutA<Config>::descriptor(stage.a, Config::kSwapped ? column : row, mma_step);
    const auto b = LayoutB<Config>::descriptor(stage.b, Config::kSwapped ? row : column, mma_step);
    Config::wgmma(sums, Config::kSwapped ? b : a, Config::kSwapped ? a : b, add);
  }

  static FB_INLINE void wait_for_stage(const Ring<Config>& ring, const Work& work, int32_t step) {
    ring.wait_until_full();
    if constexpr (Config::kGroupedAlongK) {
      constexpr int kThreads = 128 * Config::kConsumers;
      const GroupEdges<Config, kThreads> edges(work, work.first_step + step);
      if (!edges.cut_the_step()) return;
      edges.template clear<Config::kTileM, Config::kAlongKA>(ring.stage().a, threadIdx.x);
      edges.template clear<Config::kTileN, Config::kAlongKB>(ring.stage().b, threadIdx.x);
      ptx::fence_async_proxy();
      ptx::sync_threads(1, kThreads);
    }
  }

  // One stage's instructions are always queued behind those of the stage before.
  static FB_INLINE void multiply_in_place(Ring<Config>& ring, const Work& work, int group_row,
                                          Sum (&sums)[kRowBlocks][kWidth / 2]) {
#if __CUDACC_VER_MAJOR__ < 13
    // The first instruction ignores the sums, but if they are undefined then this ptxas serialises
    // every wgmma (C7515). Later ones are spared the 4% that it costs an H200 where K is 128.
    FB_UNROLL
    for (int index = 0; index < kRowBlocks * kWidth / 2; ++index) {
      sums[index % kRowBlocks][index / kRowBlocks] = 0;
    }
#endif
    Ring<Config> previous = ring;
    const int32_t steps = work.end_step - work.first_step;
    int32_t step = 0;
#pragma unroll 1
    do {
      wait_for_stage(ring, work, step);
      ptx::wgmma_fence();
      FB_UNROLL
      for (int index = 0; index < kMmaSteps * kRowBlocks; ++index) {
        const int mma_step = index / kRowBlocks, row_block = index % kRowBlocks;
        issue(ring.stage(), group_row + row_block * 64, 0, mma_step, mma_step > 0 || step > 0,
              sums[row_block]);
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
    for (int row_block = 0; row_block < kRowBlocks; ++row_block) ptx::hold(sums[row_block]);
  }

  // While one consumer promotes an instruction's sums, the other keeps the tensor cores busy.
  static FB_INLINE void multiply_promoting(const Problem& problem, Ring<Config>& ring,
                                           const Work& work, int group_row, int warp_row,
                                           float (&totals)[kRowBlocks][kColumns / 2]) {
    constexpr int kPieces = kRowBlocks * kColumns / kWidth;
    FB_UNROLL
    for (int index = 0; index < kRowBlocks * kColumns / 2; ++index) {
      totals[index % kRowBlocks][index / kRowBlocks] = 0;
    }
    Sum sums[kWidth / 2];
    const auto row = [&](int piece) { return group_row + piece % kRowBlocks * 64; };
    const auto column = [](int piece) { return piece / kRowBlocks * kWidth; };
    const auto start = [&](int piece) {
      ptx::wgmma_fence();
      FB_UNROLL
      for (int mma_step = 0; mma_step < kMmaSteps; ++mma_step)
        issue(ring.stage(), row(piece), column(piece), mma_step, mma_step > 0, sums);
      ptx::wgmma_commit();
    };
    // The scales are read while the tensor cores work.
    const auto read_scales = [&](int piece) {
      return Scales::template read<kWidth>(ring.scales(), row(piece) + warp_row, column(piece));
    };
    const int32_t steps = work.end_step - work.first_step;
    int32_t step = 0;
    // The last piece frees its stage.
    const auto promote = [&](const Ring<Config>& from, int piece, const auto& scales) {
      ptx::wgmma_wait<0>();
      if (piece == kPieces - 1) {
        if constexpr (Scales::kAny) __syncwarp();
        from.release();
      }
      ptx::hold(sums);
      scales.promote(sums, weight_of_step<Config>(problem, step),
                     &totals[piece % kRowBlocks][column(piece) / 2]);
    };
    // A consumer with short instructions prepares the next stage while they run. On an H200, two
    // with long ones would then fall into step, and both promote at once.
    if constexpr (kPieces == 1 && kWidth > (Scales::kAny ? 128 : 64)) {
#pragma unroll 1
      for (; step < steps; ++step, ring.advance()) {
        wait_for_stage(ring, work, step);
        start(0);
        promote(ring, 0, read_scales(0));
      }
    } else {
      wait_for_stage(ring, work, 0);
      start(0);
#pragma unroll 1
      for (;; ++step) {
        FB_UNROLL
        for (int piece = 0; piece + 1 < kPieces; ++piece)
          promote(ring, piece, read_scales(piece)), start(piece + 1);
        if (step + 1 == steps) break;
        const auto scales = read_scales(kPieces - 1);
        const Ring<Config> previous = ring;
        ring.advance();
        wait_for_stage(ring, work, step + 1);
        promote(previous, kPieces - 1, scales);
        start(0);
      }
      promote(ring, kPieces - 1, read_scales(kPieces - 1));
      ring.advance();
    }
  }
};

}  // namespace fewbits::gemm
