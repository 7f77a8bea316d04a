// The second kernel of a parallel split of K. It adds the slices' sums in order, and applies the
// epilogue once. Integers are added in 64 bits, so a split also widens a sum that int32 cannot
// hold.
//
// Layouts: the workspace is dense, as workspace_index has it. D may have any strides.
// Tile:    4 x 64, with a thread for each element. ReduceSpans has 8 x 128, and one for each span.
// Speed:   memory is the limit.
#pragma once

#include "gemm/cuda/tile_epilogue.cuh"

namespace fewbits::gemm {

template <class Config>
struct Reduce {
  static FB_INLINE void run(const Problem& first, const void* workspace) {
    constexpr int kPlanes = Config::kComplex ? 2 : 1;
    start_after_previous_kernel<Config>();
    Work work;
    for (Schedule<Config> schedule(first); schedule.next(first, work);) {
      const Problem& problem = problem_of<Config>(first, work);
      const int32_t m = work.first_m + threadIdx.x / Config::kTileN;
      const int32_t n = work.first_n + threadIdx.x % Config::kTileN;
      if (m >= work.end_m || n >= problem.n) continue;
      Complex<typename Config::Sum> sum{};
#pragma unroll 8
      for (int32_t slice = 0; slice < first.piece.slices; ++slice) {
        const auto* partial = static_cast<const typename Config::Partial*>(workspace) +
                              workspace_index<Config>(problem, work, slice, m, n) * kPlanes;
        sum.real += partial[0];
        if constexpr (Config::kComplex) sum.imaginary += partial[1];
      }
      write_result<typename Config::Sum, NeedsOf<Config>>(problem, work.batch, m, n, sum,
                                                          Config::kUnscaled);
    }
  }
};

// This one serves an epilogue that derives scales, or combines siblings.
template <class Config>
struct ReduceSpans {
  static FB_INLINE void run(const Problem& first, void* workspace) {
    using Epilogue = TileEpilogue<Config, Config::kTileM * Config::kTileN / kSpan>;
    const auto* partials = static_cast<const typename Config::Partial*>(workspace);
    const Piece& piece = first.piece;
    const int64_t end =
        workspace_index<Config>(first, {}, piece.slices, piece.first_m, piece.first_n);
    start_after_previous_kernel<Config>();
    const Epilogue epilogue(static_cast<typename Config::Partial*>(workspace) + end, threadIdx.x);
    if (blockIdx.x == 0 && threadIdx.x == 0) Epilogue::store_global_scales(first);
    Work work;
    for (Schedule<Config> schedule(first); schedule.next(first, work);) {
      const Problem& problem = problem_of<Config>(first, work);
      const auto add_slices = [&](SpanPlace at, int, int, float (&y)[kSpan]) {
        typename Config::Sum sums[kSpan] = {};
#pragma unroll 4
        for (int32_t slice = 0; slice < first.piece.slices; ++slice) {
          const auto* row = partials + workspace_index<Config>(problem, work, slice, at.m, 0);
          FB_UNROLL
          for (int i = 0; i < kSpan; ++i) sums[i] += row[at.column(i)];
        }
        FB_UNROLL
        for (int i = 0; i < kSpan; ++i) y[i] = sums[i];
      };
      epilogue.run(problem, work, [] {}, add_slices);
    }
  }
};

}  // namespace fewbits::gemm
