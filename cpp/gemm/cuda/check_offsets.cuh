// Asserts that a grouped product's offsets rise from 0 to at most M. One block runs it before the
// product. It is a kernel of its own because an assertion is a call, and ptxas serialises the wgmma
// of any kernel that makes a call.
#pragma once

#include "gemm/cuda/ptx.cuh"
#include "gemm/cuda/schedule.cuh"

namespace fewbits::gemm {

template <class Config>
struct CheckOffsets {
  static FB_INLINE void run(const Problem& problem, void*) {
    if constexpr (Config::kProgrammaticLaunch) {
      // The product may set itself up meanwhile. It waits for this kernel before it reads memory.
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();
    }
    bool is_sound = true;
    for (int32_t group = threadIdx.x; group < problem.parts(); group += blockDim.x) {
      const int32_t first = group > 0 ? problem.group_ends[group - 1] : 0;
      const int32_t end = problem.group_ends[group];
      is_sound &= first <= end && end <= problem.m;
    }
    if (!is_sound) {
      __assertfail("the offsets of a grouped product must rise from 0 to at most its count of rows",
                   __FILE__, __LINE__, "fewbits", 1);
    }
  }
};

}  // namespace fewbits::gemm
