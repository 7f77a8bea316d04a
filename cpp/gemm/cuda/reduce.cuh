// The second kernel of a parallel split of K. It adds the slices' sums in order, and applies the
// epilogue once. Integers are added in 64 bits, so a split also widens a sum that int32 cannot
// hold.
//
// Layouts: the workspace is dense, as workspace_index has it. D may have any strides.
// Tile:    4 x 64, with a thread for each element.
// Speed:   memory is the limit.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "gemm/epilogue.h"

namespace fewbits::gemm {

template <class Config>
struct Reduce {
  static FB_INLINE void run(const Problem& problem, const void* workspace) {
    constexpr int kPlanes = Config::kComplex ? 2 : 1;
    Work work;
    for (Schedule<Config> schedule; schedule.next(problem, work);) {
      const int32_t m = work.first_m + threadIdx.x / Config::kTileN;
      const int32_t n = work.first_n + threadIdx.x % Config::kTileN;
      if (m >= work.end_m || n >= problem.n) continue;
      Complex<typename Config::Sum> sum{};
#pragma unroll 8
      for (int32_t slice = 0; slice < Config::kSlicesToAdd; ++slice) {
        const auto* partial = static_cast<const typename Config::Partial*>(workspace) +
                              workspace_index(problem, slice, work.part, m, n) * kPlanes;
        sum.real += partial[0];
        if constexpr (Config::kComplex) sum.imaginary += partial[1];
      }
      write_result<typename Config::Sum, NeedsOf<Config>>(problem, work.batch, m, n, sum,
                                                          Config::kUnscaled);
    }
  }
};

}  // namespace fewbits::gemm
