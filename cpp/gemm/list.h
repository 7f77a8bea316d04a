// One launch can compute a list of problems that share a kernel. Each row of its grid takes one.
//
// The kernel's parameters hold the first problem whole. They then hold an entry for each problem,
// with its tensor maps and the few words in which it may differ from the first. So a list needs no
// copy to the GPU, and a CUDA graph can hold it.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm {

// Calls visit(field) for each field that a problem has of its own. `formats` says which it has.
template <class AnyProblem, class Visit>
FB_INLINE constexpr void for_each_own(const Problem& formats, AnyProblem& problem, Visit visit) {
  const auto of_matrix = [&](const Matrix& format, auto& matrix) FB_LAMBDA {
    if (format.element.storage == Storage::kAbsent) return;
    visit(matrix.data), visit(matrix.row.stride), visit(matrix.column.stride);
  };
  const auto of_operand = [&](const Operand& format, auto& operand, bool is_factor) FB_LAMBDA {
    of_matrix(format.values, operand.values), of_matrix(format.scales, operand.scales);
    of_matrix(format.zero_points, operand.zero_points);
    if (is_factor || format.scales.element.storage != Storage::kAbsent) visit(operand.global_scale);
  };
  const auto of_factor = [&](const Factor& format, auto& factor) FB_LAMBDA {
    of_operand(format, factor, true);
    FB_UNROLL_ON_GPU
    for (int i = 0; i < kUpperLevels; ++i)
      of_matrix(format.upper_scales[i], factor.upper_scales[i]);
    FB_UNROLL_ON_GPU
    for (int i = 0; i < kBiasLevels; ++i) of_matrix(format.biases[i], factor.biases[i]);
  };
  visit(problem.m), visit(problem.n), visit(problem.k);
  of_factor(formats.a, problem.a), of_factor(formats.b, problem.b);
  of_operand(formats.c, problem.c, false), of_operand(formats.d, problem.d, false);
  of_matrix(formats.bias, problem.bias);
}

// An entry has the maps of A and B if the kernel takes any, and then 8 bytes for each field.
struct ListLayout {
  int map_bytes, entry_bytes, capacity;

  FB_INLINE constexpr ListLayout(const Problem& formats, bool has_maps)
      : map_bytes(has_maps ? 256 : 0), entry_bytes(map_bytes), capacity(0) {
    int bytes = map_bytes;
    for_each_own(formats, formats, [&](const auto&) FB_LAMBDA { bytes += 8; });
    entry_bytes = round_up(bytes, 64);
    // A kernel's parameters take at most 32,764 bytes, and some go to alignment.
    const int others = sizeof(Problem) + formats.input_count * sizeof(Input) + 128;
    capacity = (32764 - others) / entry_bytes;
  }
};

}  // namespace fewbits::gemm
