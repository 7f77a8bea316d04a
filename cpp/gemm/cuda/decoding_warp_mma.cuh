// The mma.sync GEMM for weights of any format of up to 8 bits. A warp decodes 16 rows of weights
// at a time, and multiplies them by all of the tile's activations.
#pragma once

#include "gemm/cuda/decode.cuh"
#include "gemm/cuda/warp_mma.cuh"

namespace fewbits::gemm {

template <class Config>
struct LinesOfCodes {
  static FB_INLINE void load(const Problem& problem, const Work& work, int32_t step,
                             Tiles<Config>& tiles) {
    copy_lines<Config, Config::kTileN, CodeLines<Config>::kBytes>(
        problem.b.values, work.batch, work.first_n, problem.n, step,
        ceil_div(int64_t{Config::kCodeBits} * problem.k, 8), tiles.b, CodeLines<Config>::place);
  }
};

template <class Config>
struct DecodingWarpMath : WarpShare<Config> {
  using WarpShare<Config>::kParts;
  using WarpShare<Config>::kColumns;
  using Sum = typename Config::Sum;
  using Total = typename Config::Total;
  using Piece = Pieces<Config, kColumns>;

  static FB_INLINE void prepare() { Decoder<Config>::fill_tables(); }

  static FB_INLINE void multiply(const Tiles<Config>& tiles, const BlockTerms<Config>& terms,
                                 int first_row, int, Total (&totals)[kParts][kColumns / 2]) {
    const Decoder<Config> decoder;
    Sum sums[kParts][Piece::kBlocks][kColumns / 2] = {};
    FB_UNROLL
    for (int piece = 0; piece < Piece::kInStage; ++piece) {
      uint32_t weights[kParts][Piece::kTurns][4];
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        decoder.decode(tiles.b, terms, first_row + 16 * part, piece * Piece::kTurns, weights[part]);
      }
      FB_UNROLL
      for (int index = 0; index < Piece::kTurns * Config::kPlanes * kColumns / 16; ++index) {
        const int column = index % (kColumns / 16) * 16,
                  plane = index / (kColumns / 16) % Config::kPlanes;
        const int turn = index / (kColumns / 16 * Config::kPlanes),
                  in_stage = piece * Piece::kTurns + turn;
        uint32_t activations[4];
        load_columns<128>(activations, tiles.a + Panels<Config>::start_of(in_stage, plane), column,
                          in_stage % 4 * 32);
        FB_UNROLL
        for (int each = 0; each < 2 * kParts; ++each) {
          const int part = each / 2, half = each % 2;
          Sum* to = sums[part][Piece::sums_of(turn)];
          if constexpr (!Config::kPromoted) to = totals[part];
          issue_mma<Config>(to + column / 2 + 4 * half, weights[part][turn],
                            &activations[2 * half]);
        }
      }
      if constexpr (Config::kPromoted) {
        if (!Piece::ends_block(piece)) continue;
        FB_UNROLL
        for (int part = 0; part < kParts; ++part) {
          typename Piece::Scales(terms, first_row + 16 * part, piece)
              .promote(sums[part], totals[part]);
          FB_UNROLL
          for (int index = 0; index < Piece::kBlocks * Piece::kCount; ++index)
            sums[part][index / Piece::kCount][index % Piece::kCount] = 0;
        }
      }
    }
  }

  static FB_INLINE void finish(const Problem& problem, Total (&totals)[kColumns / 2]) {
    Piece::apply_global_scale(problem, totals);
  }
};

}  // namespace fewbits::gemm
