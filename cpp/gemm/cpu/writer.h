// A Writer applies the epilogue to blocks of sums, and stores them in D.
#pragma once

#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

inline constexpr int kMostBlockColumns = 512;

// These are the epilogue operands that all rows share, for up to kMostBlockColumns columns.
struct ColumnOperands {
  static constexpr int kPitch = kMostBlockColumns + kSpareWords;
  using Entries = float[kPitch];
  alignas(64) Entries factors, bias, d_scales, d_zero_points;
  float row_factor;  // It is used only if all rows have the same factor.
  int32_t first_column = -1;
};

// Returns whether the rows of every result start on bytes.
bool has_whole_rows(const Problem& problem);

class Evaluator;
class Phase;

class Writer {
 public:
  // The writer applies the operands' scales to integer sums. Other sums include them already,
  // unless `applies_scales` says otherwise, which needs the vector form. With a phase, blocks count
  // the rows of that phase.
  Writer(const Kernels& kernels, const Problem& problem, const Source& a, const Source& b,
         const Phase* phase = nullptr, bool applies_scales = false);
  ~Writer();

  // Writes up to kMostBlockColumns rows and columns of int32 or float32 sums, and overwrites
  // `sums`.
  void write(const Window& block, Rows<int32_t> sums) const;
  // These two do the same for many blocks in the same columns, whose operands are read once.
  void read_column_operands(const Window& columns, ColumnOperands& operands) const;
  void write(const Window& block, Rows<int32_t> sums, const ColumnOperands& operands) const;
  // Runs the job that completes the block's sums and writes them, if one kernel can do both.
  // Returns whether it did.
  bool multiply_and_write(const PanelProduct& job, const Window& block,
                          const ColumnOperands& operands) const;
  // Writes integer sums that may not fit int32. `room` is scratch memory, as large as the sums.
  void write_wide(const Window& block, Rows<const int64_t> sums, Rows<int32_t> room,
                  const ColumnOperands& operands) const;

  PrefetchRange upcoming(const Window& block) const;

  // Returns whether the epilogue runs on vectors, rather than on one element at a time.
  static bool has_vector_form(const Problem& problem);

 private:
  using Places = int32_t[kMostBlockColumns];
  // Returns where a block lies in D, which is what the other private functions take.
  Window placed(const Window& block, Places& places) const;
  void read_row_factors(const Window& block, float* out) const;
  // Fills in everything but the sums and the per-element operands. `row_factors` is scratch memory.
  Results results_of(const Window& block, const ColumnOperands& operands, float* row_factors) const;
  void finish(const Window& block, Rows<int32_t> sums, bool are_floats,
              const ColumnOperands& operands) const;
  void store_patterns(const Window& block, Rows<const int32_t> patterns) const;

  const Kernels& kernels_;
  const Problem& problem_;
  const Phase* const phase_;
  const Source &a_, &b_;
  const Source c_, d_;
  const Reader bias_;
  const bool keeps_sums_, has_vector_form_, are_integers_, applies_scales_, rows_share_factor_;
  // `has_planes_` says that there is a C, or that D's scales differ from row to row. `is_direct_`
  // says that the kernels can store D themselves.
  const bool has_planes_, is_direct_;
  const std::unique_ptr<const Evaluator> evaluator_;  // It is null for no expression, and for ReLU.
};

}  // namespace fewbits::gemm::cpu
