// The kernel for a few rows of A, here called tokens. They are converted once; then each task
// streams its own rows of B past them.
#pragma once

#include "gemm/cpu/scratch.h"
#include "gemm/cpu/tuned.h"

namespace fewbits::gemm::cpu {

// A thread may make one at a time.
class Dots {
 public:
  Dots(const Product& product, const Part& part);
  Dots(const Dots&) = delete;
  ~Dots();

  void multiply_all(int threads);
  // Up to kMostBlockColumns columns of D, on any thread.
  void multiply_columns(int32_t first, int count) const;

 private:
  static constexpr int kMostTokens = 4 * kDotTokens;

  void clear_after(int64_t words) const;
  void prepare_integers(int64_t words);
  bool tokens_fit_bfloat16() const;
  bool can_scale_last(const Format& format) const;
  void prepare_floats(Scratch& scratch);
  bool keeps_zeros_packed() const;
  BlockScales read_blocks(const Window& weights) const;
  void subtract_zero_points(const Window& weights, IntegerForm form, Rows<int32_t> sums) const;

  const Product& product_;
  const Kernels& kernels_;
  const bool is_integer_;
  const Window a_;
  int token_count_;  // with one more, of ones or zeros, where that is needed
  Rows<int32_t> tokens_{};
  int32_t token_zeros_[kMostTokens], token_totals_[kMostTokens];
  BlockScales blocks_{};
  int64_t rows_to_next_task_ = 0;  // of the same thread, most likely
};

}  // namespace fewbits::gemm::cpu
