// This converts between channels-first and channels-last on the CPU, where torch moves one element
// at a time.
#pragma once

#include "runtime/tensor.h"

namespace fewbits::conv {

// Copies `source` into `dest`, which is contiguous, has its shape and type, and does not overlap
// it. Returns false, with nothing done, unless that amounts to transposing a batch of matrices.
bool transpose_into(const runtime::Tensor& dest, const runtime::Tensor& source, int threads);

}  // namespace fewbits::conv
