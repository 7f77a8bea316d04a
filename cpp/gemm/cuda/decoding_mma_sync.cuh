// The GEMM for weights of any format of up to 8 bits, on the main loop of mma_sync.cuh.
//
// Layouts: A is K-major, in 16 bits or, beside 4-bit weights, in 8. B's codes are packed along K.
// Tile:    16 to 128 rows of A by 64 to 256 columns of B, and 64 to 256 elements of K. A warp
//          decodes 16 columns of B at a time, and multiplies them by all of the tile's rows of A.
// Speed:   at small M, memory and the decoder's instructions are the limit. At large M, the tensor
//          cores and the reads of A from shared memory are.
#pragma once

#include "gemm/cuda/decode.cuh"
#include "gemm/cuda/mma_sync.cuh"

namespace fewbits::gemm {

template <class Config>
struct DecodingWarpMath : WarpShare<Config> {
  using WarpShare<Config>::kRowBlocks;
  using WarpShare<Config>::kColumns;
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  using Scales = WeightScales<Config>;
  using RowsOfB = CodeRows<Config>;
  using Piece = Pieces<Config, kColumns>;
  static constexpr bool kHasTables = Config::kHasScaleTable || Config::kTableEntries > 0;

  static FB_INLINE void prepare() { Decoder<Config>::fill_tables(); }

  template <class Meanwhile>
  static FB_INLINE void multiply(const typename Config::Stage& stage,
                                 const typename Config::StageScales& scales, float, int first_row,
                                 int, Total (&totals)[kRowBlocks][kColumns / 2],
                                 Meanwhile meanwhile) {
    const Decoder<Config> decoder;
    Sum sums[kRowBlocks][Piece::kBlocks][kColumns / 2] = {};
    FB_UNROLL
    for (int piece = 0; piece < Piece::kInStage; ++piece) {
      uint32_t weights[kRowBlocks][Piece::kMmaSteps][4];
      FB_UNROLL
      for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
        const int row = first_row + 16 * row_block;
        decoder.template read<Piece::kMmaSteps>(stage.b, scales, row, piece * Piece::kMmaSteps)
            .scale_into(weights[row_block]);
      }
      FB_UNROLL
      for (int index = 0; index < Piece::kMmaSteps * Config::kPlanes * kColumns / 16; ++index) {
        const int column = index % (kColumns / 16) * 16,
                  plane = index / (kColumns / 16) % Config::kPlanes;
        const int mma_step = index / (kColumns / 16 * Config::kPlanes),
                  in_stage = piece * Piece::kMmaSteps + mma_step;
        uint32_t activations[4];
        load_columns<128>(activations, stage.a + Panels<Config>::start_of(in_stage, plane), column,
                          in_stage % 4 * 32);
        FB_UNROLL
        for (int each = 0; each < 2 * kRowBlocks; ++each) {
          const int row_block = each / 2, half = each % 2;
          Sum* to = sums[row_block][Piece::sums_of(mma_step)];
          if constexpr (!Config::kPromoted) to = totals[row_block];
          issue_mma<Config>(to + column / 2 + 4 * half, weights[row_block][mma_step],
                            &activations[2 * half]);
        }
      }
      if (piece == 0) meanwhile();
      if constexpr (Config::kPromoted) {
        if (!Piece::ends_block(piece)) continue;
        FB_UNROLL
        for (int row_block = 0; row_block < kRowBlocks; ++row_block) {
          typename Piece::Scales(scales, first_row + 16 * row_block, piece)
              .promote(sums[row_block], totals[row_block]);
          FB_UNROLL
          for (int index = 0; index < Piece::kBlocks * Piece::kCount; ++index)
            sums[row_block][index / Piece::kCount][index % Piece::kCount] = 0;
        }
      }
    }
  }

  static FB_INLINE void finish(const Problem& problem, Total (&totals)[kColumns / 2]) {
    Scales::finish(problem, totals);
  }
};

}  // namespace fewbits::gemm
