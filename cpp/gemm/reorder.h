// This host code shuffles the columns of int8 weights, so that each tensor-core thread ends up with
// 8 adjacent outputs.
#pragma once

#include "layout/view.h"

namespace fewbits::gemm {

// Returns where column n goes: with n = 32 b + 8 u + 2 v + e, u and v change places. It is its own
// inverse.
constexpr int64_t reordered_column(int64_t n) {
  return n / 32 * 32 + n / 2 % 4 * 8 + n / 8 % 4 * 2 + n % 2;
}

// Moves index i of one axis to reordered_column(i), in 8-bit views of one extent that has a
// multiple of 32 there. It checks none of this.
void reorder_axis(const layout::TensorView& dest, const layout::TensorView& src, int axis);

// Sets dest(k, reordered_column(n)) = src(k, n). The two may share memory.
void reorder_column(const layout::TensorView& dest, const layout::TensorView& src);

}  // namespace fewbits::gemm
