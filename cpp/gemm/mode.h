// What a launch's third grid index means, and which units do the arithmetic.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::gemm {

enum class Mode : int32_t {
  kGemm,                // slices of K, which add to a tile's sums in turn
  kGemmSplitKParallel,  // slices of K, each with a plane of a workspace that a second kernel sums
  kBatched,             // problems of one shape, a fixed stride apart
  kArray,               // problems of one shape, each with its own pointers
  kInvalid,
};

enum class OpClass : int32_t { kSimt, kTensorOp, kWmmaTensorOp, kSparseTensorOp };

}  // namespace fewbits::gemm
