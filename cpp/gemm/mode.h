// These enums say what a launch's third grid index counts, and which units do the arithmetic.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::gemm {

enum class Mode : int32_t {
  kGemm,                // It counts slices of K, which add to a tile's sums in turn.
  kGemmSplitKParallel,  // It counts slices of K, whose partial sums a second kernel adds up.
  kBatched,             // It counts problems of one shape, a fixed stride apart.
  kArray,               // It counts problems of one shape, each with its own pointers.
  kInvalid,
};

enum class OpClass : int32_t { kSimt, kTensorOp, kWmmaTensorOp, kSparseTensorOp };

}  // namespace fewbits::gemm
