// A prologue is an expression whose first result is quantized. Both back ends take its tensors in
// this form: as rows along the last axis, which a few outer axes count.
#pragma once

#include "numeric/storage.h"

namespace fewbits::quant {

struct Prologue {
  static constexpr int kMostArguments = 16, kMostResults = 8, kMostAxes = 4;
  // A GPU keeps a sum for each 512 elements of a row in shared memory.
  static constexpr int64_t kLongestReducedRow = 1 << 20;

  struct Argument {
    const void* data;  // It is null for a number.
    float number;
    numeric::FloatType type;
    bool is_bool;
    // These count elements, and are 0 where the argument is broadcast.
    int64_t column_stride, strides[kMostAxes];

    FB_INLINE bool is_same_in_all_rows() const {
      for (int64_t stride : strides) {
        if (stride != 0) return false;
      }
      return true;
    }
  };

  // A result is row-major. The first has no memory if it is converted.
  struct Result {
    void* data;
    numeric::FloatType type;
  };

  int64_t rows, length;
  int64_t sizes[kMostAxes];  // The innermost of the outer axes comes first.
  int32_t axes, argument_count, result_count;
  Argument arguments[kMostArguments];
  Result results[kMostResults];
};

}  // namespace fewbits::quant
