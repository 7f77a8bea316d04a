// This is the interface of the CPU's GEMM, which cpp/gemm/cpu/ defines.
#pragma once

#include <string>

#include "gemm/problem.h"

namespace fewbits::gemm {

// The policy says which kernels may run. Each one falls back on those before it.
enum class CpuPolicy : int32_t {
  kGeneral,
  kBatchInvariant,  // This allows only kernels whose bits for a row are the same at any M.
  kFastest,
};

// The caller releases the GIL first.
void run_cpu(const Problem& problem, CpuPolicy policy, int threads);

struct CpuDescription {
  std::string kernel;
  std::string reason;  // It says why no faster kernel applies, or is empty.
  int gemv_rows;       // A part with at most this many rows takes the GEMV kernel.
  bool is_rounded;     // An operand is rounded to bfloat16.
};

// Describes the kernel that run_cpu would use. It reads formats, extents and strides, but no data.
CpuDescription describe_cpu(const Problem& problem, CpuPolicy policy);

}  // namespace fewbits::gemm
