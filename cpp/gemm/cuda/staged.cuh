// Says where a main loop finds a tile's operands, some of which may have been staged (staging.cuh).
//
// A staged operand holds one piece, and may have several planes for each element. A product of two
// operands is then a sum of terms, each of which multiplies one plane by another. Floats take a
// step for each term. Integers take a launch for each, since no register could add up their terms.
#pragma once

#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

// `nibbles` has an entry for each term.
template <class Config>
FB_INLINE int of_term(uint64_t nibbles, const Problem& problem, uint32_t step) {
  const int term = Config::kStepsPerTile > 1 ? step % Config::kStepsPerTile : problem.piece.term;
  if constexpr (Config::kStepsPerTile > 1) return static_cast<uint32_t>(nibbles) >> 4 * term & 15;
  return nibbles >> 4 * term & 15;
}

// Each lesser part of a float is stored 2^8 times larger than the one before, so none underflows.
template <class Config>
FB_INLINE float weight_of_step(const Problem& problem, int32_t step) {
  if constexpr (Config::kStepsPerTile == 1) return 1;
  return bit_cast<float>((127 - 8 * of_term<Config>(Config::kTermRanks, problem, step)) << 23);
}

template <class Config, bool kIsA>
struct TilePlace {
  static constexpr bool kIsStaged = kIsA ? Config::kStagedA : Config::kStagedB;
  static constexpr int kPlanes = kIsA ? Config::kTermPlanesA : Config::kTermPlanesB;

  BatchIndex batch;
  int32_t first_row, end_row;

  FB_INLINE TilePlace(const Problem& problem, const Work& work) {
    const Piece& piece = problem.piece;
    const int32_t origin = !kIsStaged ? 0 : kIsA ? piece.first_m : piece.first_n;
    const int32_t part = Config::kGrouped ? work.batch.at[2] - piece.first_part : work.part;
    batch = kIsStaged ? BatchIndex{{0, 0, part}} : work.batch;
    first_row = (kIsA ? work.first_m : work.first_n) - origin;
    end_row = (kIsA ? work.end_m : kIsStaged ? piece.end_n : problem.n) - origin;
  }

  // Returns which of a row's tiles along K a step takes.
  static FB_INLINE int32_t tile_of(const Problem& problem, uint32_t step) {
    const int32_t tile = step / Config::kStepsPerTile;
    if constexpr (!kIsStaged) return tile;
    constexpr uint64_t kOfTerms = kIsA ? Config::kPlaneOfTermA : Config::kPlaneOfTermB;
    const int plane = kPlanes > 1 ? of_term<Config>(kOfTerms, problem, step) : 0;
    // The planes take turns after 128 bytes, which may be several tiles.
    constexpr uint32_t kInTurn = greater(128 / (Config::kTileK * Config::kElementBytes), 1);
    const uint32_t own = tile - static_cast<uint32_t>(problem.piece.first_k) / Config::kTileK;
    if constexpr (kPlanes == 1) return own;
    return (own / kInTurn * kPlanes + plane) * kInTurn + own % kInTurn;
  }

  // Returns how many of a row's bytes may be read.
  static FB_INLINE int64_t row_bytes(const Problem& problem) {
    const Matrix& values = kIsA ? problem.a.values : problem.b.values;
    return kIsStaged ? values.row.stride >> 3
                     : ceil_div(int64_t{values.element.bits} * problem.k, 8);
  }
};

}  // namespace fewbits::gemm
