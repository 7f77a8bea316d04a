// This is the kernel of a simulated accumulator, whose arithmetic is in gemm/accumulate.h.
#pragma once

#include "gemm/cpu/writer.h"
#include "gemm/run_cpu.h"

namespace fewbits::gemm::cpu {

// A block starts a multiple of 8 rows and columns from the part's first element.
void multiply_accumulating(const Kernels& kernels, const Problem& problem, const Source& a,
                           const Source& b, const Writer& writer, const Part& part, int threads);

CpuDescription describe_accumulating(const Problem& problem);

}  // namespace fewbits::gemm::cpu
