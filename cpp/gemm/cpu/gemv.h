// This is the GEMV kernel, for a few rows of A, which are called tokens. The tokens are converted
// once, and then each task streams its own part of B past them.
#pragma once

#include "gemm/cpu/scratch.h"
#include "gemm/cpu/tuned.h"

namespace fewbits::gemm::cpu {

// A thread may have only one of these at a time, because they share its scratch memory.
class Gemv {
 public:
  // One of these may be a token of ones or zeros.
  static constexpr int kMostTokens = 4 * kGemvTokens;

  Gemv(const Product& product, const Part& part);
  Gemv(const Gemv&) = delete;
  ~Gemv();

  // B's biases multiply the tokens' sums, which would turn an infinite result into NaN.
  bool can_multiply() const { return has_finite_sums_; }

  void multiply_all(int threads);
  // Computes up to kMostBlockColumns columns of D. Any thread may call it.
  void multiply_columns(int32_t first, int count) const;

 private:
  void clear_after(int64_t words) const;
  void prepare_integers(int64_t words);
  bool tokens_fit_bfloat16() const;
  bool can_scale_last(const Format& format) const;
  void prepare_floats();
  void prepare_wholes();
  void find_blocks(int per_lane);
  void multiply_decoded(const Window& weights, Rows<int32_t> sums) const;
  void sum_tokens_by_block();
  bool keeps_zeros_packed() const;
  MicroScales read_micro_levels(const Window& weights, const BlockScales& blocks) const;
  void add_biases(const Window& weights, Rows<float> sums) const;
  BlockScales read_blocks(const Window& weights) const;
  void subtract_zero_points(const Window& weights, IntegerForm form, Rows<int32_t> sums) const;

  const Product& product_;
  const Kernels& kernels_;
  const GemvForm form_;
  const bool is_integer_;  // The sums are int32.
  const Window a_;
  int token_count_;  // This includes an extra token of ones or zeros, where one is needed.
  Rows<int32_t> tokens_{};
  int32_t token_zeros_[kMostTokens], token_totals_[kMostTokens];
  WholeCodes codes_{};
  BlockScales blocks_{};
  // This is the finest level of B's scales that is read as floats. Any below it are MicroLevels.
  const Reader* scales_;
  Rows<float> token_sums_{};  // There is one for each block of B's biases.
  bool has_finite_sums_ = true;
  // The same thread's next task most likely starts this many rows on.
  int64_t rows_to_next_task_ = 0;
};

}  // namespace fewbits::gemm::cpu
