// This file chooses the CPU kernel for a problem, and says why no faster one applies.
#pragma once

#include "gemm/cpu/kernels.h"
#include "gemm/run_cpu.h"

namespace fewbits::gemm::cpu {

struct Choice {
  bool is_general;
  Arithmetic arithmetic;  // The panel kernel uses this arithmetic.
  bool is_wide;           // The integer sums could overflow int32.
  int32_t segment;        // Under Arithmetic::kScaled, this many columns share all their scales.
  int gemv_rows;          // A part with at most this many rows takes the GEMV kernel.
  const char* reason;     // It says why no faster kernel applies, or is null.
  bool is_depthwise = false;
};

// Returns how many of B's finest levels the GEMV kernel reads as MicroLevels, which may be none.
int micro_levels(const Factor& b, int codes_per_lane, int32_t k);

const Kernels& active_kernels();

Choice choose(const Kernels& kernels, const Problem& problem, CpuPolicy policy);

}  // namespace fewbits::gemm::cpu
