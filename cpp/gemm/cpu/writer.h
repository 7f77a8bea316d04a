// Takes blocks of sums through the epilogue and into D.
#pragma once

#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

inline constexpr int kMostBlockColumns = 512;

// What the epilogue needs that is the same for every row, in up to kMostBlockColumns columns.
struct ColumnTerms {
  static constexpr int kPitch = kMostBlockColumns + kSpareWords;
  using Line = float[kPitch];
  alignas(64) Line factors, bias, d_scales, d_zero_points;
  float row_factor;  // where the rows share one
  int32_t first_column = -1;
};

class Writer {
 public:
  // The operands' scales are still to be applied to integer sums, and to no others.
  Writer(const Kernels& kernels, const Problem& problem, const Source& a, const Source& b);

  // Up to kMostBlockColumns rows and columns of int32 or float32 sums, which are overwritten.
  void write(const Window& block, Rows<int32_t> sums) const;
  // The same, for many blocks that lie within the columns whose terms were read.
  void read_terms(const Window& columns, ColumnTerms& terms) const;
  void write(const Window& block, Rows<int32_t> sums, const ColumnTerms& terms) const;
  // Does the job that completes the block's sums, and writes them, if one kernel can do both.
  bool multiply_and_write(const PanelProduct& job, const Window& block,
                          const ColumnTerms& terms) const;
  void write_wide(const BatchIndex& batch, int32_t m, int32_t n, int64_t sum) const;

  Upcoming upcoming(const Window& block) const { return d_.upcoming(block); }

  // Whether the epilogue runs on vectors, rather than an element at a time.
  static bool has_vector_form(const Problem& problem);

 private:
  void read_row_factors(const Window& block, float* out) const;
  // All but the sums and the planes. `row_factors` is room for those.
  Results results_of(const Window& block, const ColumnTerms& terms, float* row_factors) const;
  void finish(const Window& block, Rows<int32_t> sums, const ColumnTerms& terms) const;
  void store_patterns(const Window& block, Rows<const int32_t> patterns) const;

  const Kernels& kernels_;
  const Problem& problem_;
  const Source &a_, &b_;
  const Source c_, d_;
  const Reader bias_;
  const bool keeps_sums_, has_vector_form_, are_integers_, rows_share_factor_;
  // Whether C, or D's scales, differ from row to row; and whether kernels can store D themselves.
  const bool has_planes_, is_direct_;
};

}  // namespace fewbits::gemm::cpu
