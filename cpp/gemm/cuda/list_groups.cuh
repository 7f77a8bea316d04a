// Runs before a grouped product. It lists the groups that have rows, so that no block of the
// product walks past the empty ones, and it clears the rows of a new result that come after the
// last group.
//
// It also asserts that the offsets rise from 0 to at most M, or K if the groups lie along K. Those
// need no list. An assertion is a call, and ptxas serialises the wgmma of any kernel that makes
// one.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "quant/cuda/span.cuh"

namespace fewbits::gemm {

template <class Config>
struct ListGroups {
  static FB_INLINE void run(const Problem& problem, void*) {
    start_after_previous_kernel<Config>();
    if (blockIdx.x == 0 && threadIdx.x < 32) list(problem);
    if constexpr (Config::kClearedBytes > 0) clear(problem);
  }

 private:
  // Each lane takes a run of the groups.
  static FB_INLINE void list(const Problem& problem) {
    const int lane = threadIdx.x;
    const int32_t share = ceil_div(problem.parts(), 32), first = lane * share;
    const int32_t* ends = Config::kAlongK ? problem.depth_ends : problem.group_ends;
    const int32_t extent = Config::kAlongK ? problem.k : problem.m;
    const auto for_each_group = [&](auto body) {
      const int32_t end = lesser(first + share, problem.parts());
      int32_t row = first > 0 && first < end ? ends[first - 1] : 0;
#pragma unroll 4
      for (int32_t index = first; index < end; ++index) {
        const Group group{index, row, ends[index]};
        body(group);
        row = group.end_row;
      }
    };
    int32_t count = 0;
    bool is_sound = true;
    for_each_group([&](Group group) {
      is_sound &= group.first_row <= group.end_row && group.end_row <= extent;
      count += group.first_row < group.end_row;
    });
    if (__any_sync(~0u, !is_sound)) {
      if (lane == 0) {
        __assertfail(
            "the offsets of a grouped product must rise from 0 to at most the size that they "
            "divide",
            __FILE__, __LINE__, "fewbits", 1);
      }
      return;
    }
    if constexpr (Config::kAlongK) return;
    int32_t end = count;
    FB_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int32_t before = __shfl_sync(~0u, end, (lane - distance) & 31);
      end += lane >= distance ? before : 0;
    }
    Group* next = problem.groups + end - count;
    for_each_group([&](Group group) {
      if (group.first_row < group.end_row) *next++ = group;
    });
    if (lane == 31) *next = {-1};
  }

  // D is dense, and each row is a multiple of Config::kClearedBytes.
  static FB_INLINE void clear(const Problem& problem) {
    constexpr int kBytes = Config::kClearedBytes;
    const Matrix& d = problem.d.values;
    const int64_t row_bytes = int64_t{problem.n} * d.element.width() / 8;
    const int32_t first_row = greater(problem.group_ends[problem.parts() - 1], 0);
    const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    for (int64_t byte = first_row * row_bytes + thread * kBytes; byte < problem.m * row_bytes;
         byte += gridDim.x * blockDim.x * kBytes) {
      quant::cuda::Words<kBytes>().store(d.data + byte);
    }
  }
};

}  // namespace fewbits::gemm
