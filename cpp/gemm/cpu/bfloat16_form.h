// This file says how an operand becomes bfloat16 for AMX. Where that can be exact, it is.
#pragma once

#include "gemm/cpu/kernels.h"

namespace fewbits::gemm::cpu {

enum class Bfloat16Form {
  kExact,
  kWithoutGlobalScale,  // It is exact if the epilogue applies the global scale.
  kWithoutScales,       // It is exact if the epilogue applies all the scales.
  kRounded,
};

// Without `may_defer`, the epilogue applies nothing.
Bfloat16Form bfloat16_form(const Kernels& kernels, const Factor& operand, bool may_defer);

// An operand is the product of these two. The second's scales do not change along K.
struct DeferredScales {
  DeferredScales(const Factor& operand, Bfloat16Form form);

  // Returns whether the deferred scales are so near 1 that a sum without them keeps within
  // float32's range, unless the result itself is extreme.
  bool are_moderate(const Kernels& kernels, const Part& part, int32_t first_row,
                    int32_t rows) const;

  Factor multiplied;
  Operand deferred;
};

}  // namespace fewbits::gemm::cpu
