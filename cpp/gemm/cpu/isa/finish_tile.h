// This applies the epilogue to a tile of integer sums that is still in registers. Its stores then
// drain while the next tile is multiplied. In a pass of their own, they would wait for L2.
#pragma once

#include "gemm/cpu/isa/finish.h"

namespace fewbits::gemm::cpu::FEWBITS_ISA {

#if defined(__AVX512F__)
class TileFinisher {
 public:
  static constexpr int kVectors = 4;

  // Returns whether it can handle these results.
  bool prepare(const Problem& problem, const Results& results) {
    results_ = results;
    form_ = fast_path(problem, results);
    floor_ = problem.function == Function::kRelu ? Floats{} : -numeric::infinity<Floats>();
    if (results.columns != kVectors * kLanes || results.c.data) return false;
    if (form_ != FastPath::kBytes) return form_ != FastPath::kNone;
    if (!has_alike_rows(problem, results)) return false;
    requantizer_.prepare(problem, results, 0, results.columns);
    return requantizer_.is_moderate();
  }

  FB_INLINE void operator()(int first_row, const Ints (&tile)[kTileRows][kVectors]) const {
    const int count = results_.rows - first_row;
    // The stores cannot alias these copies.
    const Rows<uint8_t> all = results_.destination;
    const int32_t* const places = results_.places;
    const auto row_of = [&](int r) FB_LAMBDA {
      return all[places ? places[first_row + r] : first_row + r];
    };
    if (form_ == FastPath::kBytes) {
      FB_UNROLL
      for (int r = 0; r < kTileRows; ++r) {
        if (r >= count) return;
        Floats codes[kVectors];
        FB_UNROLL
        for (int v = 0; v < kVectors; ++v) codes[v] = requantizer_.moderate_code(tile[r][v], v);
        store(row_of(r), requantizer_.bytes(codes));
      }
      return;
    }
    const Problem linear = linear_part(false, 0);
    const Rows<const float> row_factors = results_.row_factors.from(first_row);
    const float *column_factors = results_.column_factors, *bias = results_.bias;
    const bool is_float32 = form_ == FastPath::kFloat32;
    FB_UNROLL
    for (int r = 0; r < kTileRows; ++r) {
      if (r >= count) return;
      Floats y[kVectors];
      FB_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        y[v] = gemm::finish(linear, to_floats(tile[r][v]), broadcast(*row_factors[r]),
                            load<Floats>(column_factors + v * kLanes), Floats{},
                            load<Floats>(bias + v * kLanes));
        y[v] = numeric::Lanes<Floats>::at_least(y[v], floor_);
      }
      uint8_t* const to = row_of(r);
      if (is_float32) {
        FB_UNROLL
        for (int v = 0; v < kVectors; ++v) store(to + v * kVectorBytes, y[v]);
      } else {
        FB_UNROLL
        for (int v = 0; v < kVectors; ++v)
          store(to + v * kVectorBytes / 2, narrow<uint16_t>(numeric::to_bfloat16(y[v])));
      }
    }
  }

 private:
  Results results_;
  FastPath form_;
  Floats floor_;
  Requantizer<kVectors> requantizer_;
};
#else
// A narrower tile would write parts of cache lines, and has no registers to spare.
struct TileFinisher {
  static constexpr int kVectors = 0;
};
#endif

}  // namespace fewbits::gemm::cpu::FEWBITS_ISA
