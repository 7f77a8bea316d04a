// The data gradient of a strided convolution would multiply mostly zeros. Its pixels fall into
// phases, by the remainders of their positions under the stride, and the pixels of a phase meet the
// source with the same few taps. Each phase is therefore a smaller convolution with no divisor.
//
//   3 taps at stride 2    position   0     1   2     3   4
//                         taps       0, 2  1   0, 2  1   0, 2
//
// The kernels count a phase's own rows and columns. The Writer finds those rows in the result, and
// a PhaseFilter finds those columns in B.
#pragma once

#include <vector>

#include "gemm/cpu/reader.h"

namespace fewbits::gemm::cpu {

// Returns whether the problem is multiplied a phase at a time. The chunks of a simulated
// accumulator count every term, so it has to take the zeros too.
bool has_phases(const Problem& problem);

class Phase {
 public:
  static int32_t count(const Gather& gather);
  // Returns whether a scale or a zero point of A has one entry for all the rows of an image.
  static bool keeps_images_whole(const Gather& gather, const Matrix& matrix);

  Phase(const Problem& whole, int32_t index);

  // This has the phase's M, K and gather, and the matrices of the whole. K may be 0.
  const Problem& problem() const { return problem_; }
  // This is A, with the scales and zero points of the phase's rows.
  const Operand& source() const { return source_; }
  // Returns the K of the whole.
  int32_t all_columns() const { return all_columns_; }

  // These rows of the result are evenly spaced.
  struct Line {
    int32_t first, step, count;
  };
  // Returns where the phase's rows lie in the result, from `row` to the end of the last axis.
  Line line_from(int32_t row) const;
  // Returns where the window's first columns lie in B, for as long as they are contiguous.
  Window first_taps(Window window) const;

 private:
  // Along one axis, the phase takes every `step`th of `extent` places, from `first` on.
  struct Selection {
    int32_t first, step, extent;
  };

  void list_columns(const Selection (&taps)[kSpatialAxes]);

  Problem problem_;
  Operand source_;
  const int32_t all_columns_;
  Selection positions_[kSpatialAxes];
  std::vector<int32_t> columns_;  // Each tap starts at this column of B.
};

}  // namespace fewbits::gemm::cpu
