// Which CPU kernel a problem gets, and why no faster one.
#pragma once

#include "gemm/cpu/kernels.h"
#include "gemm/run_cpu.h"

namespace fewbits::gemm::cpu {

struct Choice {
  bool is_general;
  Arithmetic arithmetic;  // of the blocked kernel
  bool is_wide;           // integer sums could pass int32
  int32_t segment;        // the columns that share all scales, for Arithmetic::kScaled
  int dot_rows;           // a part with no more rows than this takes the dot kernel
  const char* reason;     // why no faster kernel; null if there is none
  bool is_depthwise = false;
};

const Kernels& active_kernels();

Choice choose(const Kernels& kernels, const Problem& problem, CpuPolicy policy);

}  // namespace fewbits::gemm::cpu
