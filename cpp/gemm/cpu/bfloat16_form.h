// This file says how an operand becomes bfloat16 for AMX. Where that can be exact, it is.
#pragma once

#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

enum class Bfloat16Form {
  kExact,
  kSplitsGlobalScale,  // It is exact if the epilogue applies the global scale's mantissa.
  kSplitsScales,       // It is exact if the epilogue applies the mantissas of all the scales.
  kRounded,
};

// Without `may_defer`, the epilogue applies nothing.
Bfloat16Form bfloat16_form(const Kernels& kernels, const Factor& operand, bool may_defer);

// An operand is the product of what AMX multiplies and of scales that do not change along K.
class SplitOperand {
 public:
  SplitOperand(const Kernels& kernels, const Factor& operand, Bfloat16Form form);

 private:
  Factor with_part(const Factor& operand, Bfloat16Form form, ScalePart part);

  float global_power_, global_mantissa_;
  const Factor multiplied_, deferred_;

 public:
  const Source multiplied, deferred;
};

}  // namespace fewbits::gemm::cpu
