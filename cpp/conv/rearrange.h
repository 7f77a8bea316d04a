// These functions rearrange a convolution's tensors in host memory. `dest` and `src` may share
// memory.
#pragma once

#include "conv/problem.h"
#include "layout/view.h"

namespace fewbits::conv {

// Copies each element's bits between two layouts. A 5-D view stands for a 4-D one: NDHWC for
// (N D, H, W, C), and NGHWC for (N, H, W, G C).
void convert_layout(const layout::TensorView& dest, const layout::TensorView& src);

// Sets dest(gemm::reordered_column(k), r, s, c) = src(k, r, s, c).
void reorder_filters(const layout::TensorView& dest, const layout::TensorView& src, Operator op);

}  // namespace fewbits::conv
