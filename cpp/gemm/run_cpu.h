// The CPU's GEMM, which cpp/gemm/cpu/ defines.
#pragma once

#include <string>

#include "gemm/problem.h"

namespace fewbits::gemm {

// Which kernels may run. Each falls back on those before it.
enum class CpuPolicy : int32_t {
  kGeneral,
  kBatchInvariant,  // only kernels whose bits for a row are the same at any M
  kFastest,
};

// Called without the GIL.
void run_cpu(const Problem& problem, CpuPolicy policy, int threads);

struct CpuDescription {
  std::string kernel;
  std::string reason;  // why no faster kernel; empty if there is none
  int dot_rows;        // a part with no more rows than this takes the dot kernel
};

// Reads formats, extents and strides, and no data.
CpuDescription describe_cpu(const Problem& problem, CpuPolicy policy);

}  // namespace fewbits::gemm
