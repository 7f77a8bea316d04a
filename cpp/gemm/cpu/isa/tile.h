// The micro-kernel: a tile of 6 rows by up to 4 vectors (2 with 16 registers) stays in registers
// while each word of the rows is broadcast and multiplied by the panel's. The multipliers bound it.
#pragma once

#include "gemm/cpu/isa/words.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

inline constexpr int kPanelVectors = kRegisters / 8;

#define FB_FOR_TILE \
  FB_UNROLL for (int r = 0; r < kTileRows; ++r) FB_UNROLL for (int v = 0; v < kVectors; ++v)

// The sum of (row - y)(lane - z) is that of row * lane, less y times the lane's total, less z times
// the total of (row - y).
template <int kVectors>
FB_INLINE void subtract_zero_points(const PanelProduct& product, int row, int segment,
                                    Ints (&tile)[kTileRows][kVectors]) {
  const Terms &rows = product.row_terms, &lanes = product.lane_terms;
  const int64_t of_row = row * rows.pitch + segment, of_lane = segment * lanes.pitch;
  const auto subtract = [&](const int32_t* by_row, int64_t pitch, const int32_t* by_lane)
                            __attribute__((always_inline)) {
                              Ints factors[kVectors];
                              FB_UNROLL
                              for (int v = 0; v < kVectors; ++v)
                                factors[v] = load<Ints>(by_lane + of_lane + v * kLanes);
                              FB_FOR_TILE tile[r][v] -= by_row[of_row + r * pitch] * factors[v];
                            };
  if (rows.zeros && product.row_zeros_are_equal) {
    subtract(rows.zeros, 0, lanes.totals);
  } else if (rows.zeros) {
    subtract(rows.zeros, rows.pitch, lanes.totals);
  }
  if (lanes.zeros) subtract(rows.totals, rows.pitch, lanes.zeros);
}

template <int kVectors, class Vector>
FB_INLINE void add_products(const int32_t* rows, const int32_t* panel, int first, int end,
                            Upcoming upcoming, Vector (&tile)[kTileRows][kVectors]) {
  const uint8_t* ahead = upcoming.rows.data + first / 16 * upcoming.advance;
  rows += first;
  panel += first * kVectors * kLanes;
  for (int left = end - first; left > 0; left -= 16, ahead += upcoming.advance) {
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r) __builtin_prefetch(ahead + r * upcoming.rows.pitch, 0, 2);
    const int32_t* const stop = rows + lesser(left, 16);
    do {
      Vector lanes[kVectors];
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v) lanes[v] = load<Vector>(panel + v * kLanes);
      FB_FOR_TILE {
        tile[r][v] = multiply_add(tile[r][v], Vector(Ints{} + rows[r * kRowPitch]), lanes[v]);
      }
      panel += kVectors * kLanes;
    } while (++rows != stop);
  }
}

template <Arithmetic kArithmetic, class Vector, int kVectors>
void multiply_tiles(const PanelProduct& product) {
  Upcoming upcoming = product.upcoming;
  for (int row = 0; row < product.row_count; row += kTileRows) {
    const int32_t* rows = product.rows + row * kRowPitch;
    const Rows<int32_t> sums{product.sums[row], product.sums.pitch};
    upcoming.rows.data = product.upcoming.rows[row];
    for (int first = 0, segment = 0; first < product.words; ++segment) {
      const int end = lesser(first + product.segment_words, product.words);
      Vector tile[kTileRows][kVectors];
      if (kArithmetic != Arithmetic::kScaled && product.accumulate) {
        FB_FOR_TILE tile[r][v] = load<Vector>(sums[r] + v * kLanes);
      } else {
        FB_FOR_TILE tile[r][v] = Vector{};
      }
      if constexpr (kArithmetic != Arithmetic::kFloat) {
        subtract_zero_points(product, row, segment, tile);
      }
      add_products(rows, product.panel, first, end, upcoming, tile);
      if constexpr (kArithmetic == Arithmetic::kScaled) {
        const Terms &by_row = product.row_terms, &by_lane = product.lane_terms;
        const float* row_scales = by_row.scales + row * by_row.pitch + segment;
        const float* lane_scales = by_lane.scales + segment * by_lane.pitch;
        const int64_t pitch = by_row.pitch;
        FB_FOR_TILE {
          const Floats scale = row_scales[r * pitch] * load<Floats>(lane_scales + v * kLanes);
          int32_t* sum = sums[r] + v * kLanes;
          store(sum, multiply_add(load<Floats>(sum), to_floats(tile[r][v]), scale));
        }
      } else {
        FB_FOR_TILE store(sums[r] + v * kLanes, tile[r][v]);
      }
      first = end;
    }
  }
}

#undef FB_FOR_TILE

template <int kVectors = kPanelVectors>
void multiply_panel(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.lanes < kVectors * kLanes) return multiply_panel<kVectors - 1>(product);
  }
  switch (product.arithmetic) {
    case Arithmetic::kFloat:
      return multiply_tiles<Arithmetic::kFloat, Floats, kVectors>(product);
    case Arithmetic::kInteger:
      return multiply_tiles<Arithmetic::kInteger, Ints, kVectors>(product);
    case Arithmetic::kScaled:
      for (int row = 0; !product.accumulate && row < product.row_count; ++row) {
        __builtin_memset(product.sums[row], 0, kVectors * kVectorBytes);
      }
      return multiply_tiles<Arithmetic::kScaled, Ints, kVectors>(product);
  }
}

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
