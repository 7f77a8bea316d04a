// The CPU's GEMM, which cpp/gemm/cpu/ defines.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm {

// What python/fewbits/gemm/_cpu.py chose for a call. It stays valid for every call with the same
// formats, extents and strides.
struct CpuLaunch {
  int32_t kernel = 0;  // 0 is the general kernel; cpp/gemm/cpu/ numbers the others
  // What the kernel asked to have prepared from B and kept, such as packed panels; or null.
  const uint8_t* prepared = nullptr;
  int64_t prepared_bytes = 0;
  int32_t threads = 1;
};

// Called without the GIL. It must refuse a kernel that cannot do the problem, and check the size of
// `prepared`: both come from Python.
void run_cpu(const Problem& problem, const CpuLaunch& launch);

}  // namespace fewbits::gemm
