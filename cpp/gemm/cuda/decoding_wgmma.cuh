// Hopper's GEMM for weights of any format of up to 8 bits, on the main loop of pipeline.cuh.
//
// Layouts: A is K-major, in 16 bits or, beside 4-bit weights, in 8. B's codes are packed along K.
// Tile:    8 to 256 rows of A by 64 or 128 columns of B, and 64 to 256 elements of K. Only wgmma's
//          64-row operand can come from registers, so the weights take that side.
// Speed:   a consumer decodes one piece while the tensor cores multiply the one before. At small M,
//          memory and the decoder's instructions are the limit, and at large M the tensor cores.
#pragma once

#include "gemm/cuda/decode.cuh"
#include "gemm/cuda/wgmma.cuh"

namespace fewbits::gemm {

template <class Config>
struct PanelsLayout {
  using Panel = TileLayout<Panels<Config>, Config::kTileM, true>;

  template <int kSharers, class Copy>
  static FB_INLINE void for_each_box(int share, int32_t first_row, int32_t step, Copy copy) {
    constexpr int kPanels = Panels<Config>::kInStage;
    FB_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Panel::template for_each_box<kSharers>(
          share, first_row, step * kPanels + panel, [&](int offset, int32_t inner, int32_t outer) {
            copy(panel * Panels<Config>::kBytes + offset, inner, outer);
          });
    }
  }
};

// TMA moves codes as bytes.
template <class Config>
struct CodeBytes {
  static constexpr int kElementBytes = 1, kTileK = CodeRows<Config>::kBytes;
};

template <class Config>
using DecodingLoader =
    TmaLoader<Config, PanelsLayout<Config>, TileLayout<CodeBytes<Config>, Config::kTileN, true>>;

template <class Config>
struct DecodingMath {
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  using Scales = WeightScales<Config>;
  static constexpr int kColumns = Config::kTileM, kRowBlocks = 1;

  static FB_INLINE void prepare() { Decoder<Config>::fill_tables(); }

  static FB_INLINE void multiply(const Problem& problem, Ring<Config>& ring, const Work& work,
                                 int group_row, int warp_row, Total (&totals)[1][kColumns / 2]) {
    const int32_t steps = work.end_step - work.first_step;
    if constexpr (Config::kConsumersAlongK == 1) {
      multiply_pieces<0>(ring, steps, group_row + warp_row, totals);
    } else if (ptx::warp_index() < 4) {
      multiply_pieces<0>(ring, steps, warp_row, totals);
    } else {
      multiply_pieces<kConsumerPieces>(ring, steps, warp_row, totals);
    }
    Scales::finish(problem, totals[0]);
  }

 private:
  using Piece = Pieces<Config, kColumns>;
  static constexpr int kConsumerPieces = Piece::kInStage / Config::kConsumersAlongK;
  static_assert(kConsumerPieces % 2 == 0, "pieces take turns with two sets of registers");

  // Multiplies this consumer's pieces of each stage, which start at piece kFirst.
  template <int kFirst>
  static FB_INLINE void multiply_pieces(Ring<Config>& ring, int32_t steps, int row,
                                        Total (&totals)[1][kColumns / 2]) {
    const Decoder<Config> decoder;
    uint32_t fragments[2][Piece::kMmaSteps][4];
    // A wait for all but one piece frees the registers of the one before. Reading ahead of that
    // wait hides the latency of look-ups. Short tiles and promoted sums leave no registers for it.
    // Values that get no scale are the fragments themselves, so ptxas would read them straight into
    // the registers that a wgmma still needs.
    constexpr bool kReadsAhead =
        Config::kTileM > 64 && !Config::kPromoted && Config::kScaling == Scaling::kWeights;
    const auto decode = [&](int piece) {
      if constexpr (!kReadsAhead) ptx::wgmma_wait<1>();
      auto unscaled = decoder.template read<Piece::kMmaSteps>(ring.stage().b, ring.scales(), row,
                                                              piece * Piece::kMmaSteps);
      if constexpr (kReadsAhead) ptx::wgmma_wait<1>(), ptx::hold(unscaled.values);
      unscaled.scale_into(fragments[piece % 2]);
    };
    Sum sums[Piece::kBlocks][kColumns / 2];
    FB_UNROLL
    for (int index = 0; index < kColumns / 2; ++index) totals[0][index] = 0;
    ring.wait_until_full();
    decode(kFirst);
    constexpr int kLast = kFirst + kConsumerPieces - 1;
    const auto start = [&](int piece) {
      if constexpr (Config::kPromoted) {
        issue(ring.stage(), piece, fragments[piece % 2], sums);
      } else {
        issue(ring.stage(), piece, fragments[piece % 2], totals);
      }
    };
    const auto promote = [&](const Ring<Config>& from, int piece) {
      if constexpr (Config::kPromoted) {
        if (!Piece::ends_block(piece)) return;
        const typename Piece::Scales scales(from.scales(), row, piece);
        ptx::wgmma_wait<0>();
        FB_UNROLL
        for (int block = 0; block < Piece::kBlocks; ++block) ptx::hold(sums[block]);
        scales.promote(sums, totals[0]);
      }
    };
    // The loop turns while a piece is under way, so that its own instructions delay none.
    start(kFirst);
#pragma unroll 1
    for (int32_t left = steps;;) {
      FB_UNROLL
      for (int piece = kFirst; piece < kLast; ++piece) {
        decode(piece + 1);
        promote(ring, piece);
        start(piece + 1);
      }
      // The stage's codes have all been read, as Ring::release_after_loads explains.
      ptx::fence_async_proxy();
      if (--left == 0) break;
      const Ring<Config> previous = ring;
      ring.advance();
      ring.wait_until_full();
      decode(kFirst);
      promote(previous, kLast);
      start(kFirst);
      ptx::wgmma_wait<1>();
      __syncwarp();
      previous.release();
    }
    promote(ring, kLast);
    ptx::wgmma_wait<0>();
    __syncwarp();
    ring.release();
    ring.advance();
    ptx::hold(totals[0]);
  }

  template <int kBlocks>
  static FB_INLINE void issue(const typename Config::Stage& stage, int piece,
                              uint32_t (&fragments)[Piece::kMmaSteps][4],
                              Sum (&sums)[kBlocks][kColumns / 2]) {
    FB_UNROLL
    for (int mma_step = 0; mma_step < Piece::kMmaSteps; ++mma_step) ptx::hold(fragments[mma_step]);
    ptx::wgmma_fence();
    FB_UNROLL
    for (int index = 0; index < Piece::kMmaSteps * Config::kPlanes; ++index) {
      const int mma_step = index / Config::kPlanes, plane = index % Config::kPlanes;
      const int in_stage = piece * Piece::kMmaSteps + mma_step;
      const uint64_t columns = PanelsLayout<Config>::Panel::descriptor(
          stage.a, Panels<Config>::start_of(in_stage, plane) / 128, in_stage % 4);
      const bool restarts = Config::kPromoted && plane == 0 && Piece::starts_block(piece, mma_step);
      Config::wgmma(sums[Piece::sums_of(mma_step)], fragments[mma_step], columns, !restarts);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace fewbits::gemm
