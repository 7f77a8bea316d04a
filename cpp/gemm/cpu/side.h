// A Side is one operand of the panel kernel: the rows, or the lanes. It fetches windows as words.
#pragma once

#include "gemm/cpu/chunks.h"
#include "gemm/cpu/tuned.h"

namespace fewbits::gemm::cpu {

class Side {
 public:
  Side(const Product& product, const Part& part, const Chunks& chunks, bool is_a, bool is_lanes);

  // Under Arithmetic::kBfloat16, the totals mark the rows that have a tiny number.
  struct Fetched {
    Rows<const int32_t> words;
    QuantParams params;
  };

  Window window(int32_t first_row, int rows, int64_t chunk) const {
    return {batch_, first_row, rows, chunks_.first_column(chunk), chunks_.depth(chunk)};
  }

  // Returns a chunk of some rows, with rows of zeros up to `padded_rows`. It is valid until the
  // thread next fetches from a side of this kind.
  Fetched fetch(int32_t first_row, int rows, int padded_rows, int64_t chunk,
                const Side& other) const;

  // Returns room for that many of each parameter.
  QuantParams params_in(Scratch& scratch, int64_t count, int64_t pitch) const;

  bool needs_totals(const Side& other) const {
    return other.has_zeros || chunks_.arithmetic == Arithmetic::kBfloat16;
  }

  const Source& source;
  const int32_t first, count;
  IntegerForm form;
  bool has_zeros;

 private:
  Rows<const int32_t> copy(const Window& window, int padded_rows, int64_t chunk,
                           bool& may_be_tiny) const;

  const Kernels& kernels_;
  const Chunks& chunks_;
  const BatchIndex batch_;
  const bool is_lanes_;
};

}  // namespace fewbits::gemm::cpu
