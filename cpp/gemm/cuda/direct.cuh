// A convolution with so few filters in a group that a tile would be nearly empty, such as a
// depthwise one.
//
// Layouts: channels come last, and A is the gathered operand.
// Tile:    none. A thread takes one result, and neighbouring threads take neighbouring channels.
// Speed:   the arithmetic of addresses is the limit.
#pragma once

#include "gemm/cuda/schedule.cuh"
#include "gemm/epilogue.h"

namespace fewbits::gemm {

template <class Config>
struct Direct {
  static FB_INLINE void run(const Problem& problem, void*) {
    using Sum = typename Config::Sum;
    using Value = typename Config::Value;
    const Gather& gather = problem.gather;
    const uint32_t channels = problem.parts() * problem.n;
    const uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
    const int32_t m = thread / channels, channel = thread % channels, n = channel % problem.n;
    if (m >= problem.m) return;
    const BatchIndex batch{{0, 0, channel / problem.n}};
    const Pixel pixel = gather.pixel(m);
    Sum sum = 0;
#pragma unroll Config::kUnrolledTaps
    for (int32_t tap = 0; tap < gather.axes[0].taps * gather.axes[1].taps * gather.axes[2].taps;
         ++tap) {
      Gather one_channel = gather;
      one_channel.channels = 1;
      PatchElement element = one_channel.patch_element(tap);
#pragma unroll 1
      for (; element.channel < gather.channels; ++element.channel) {
        const int32_t k = tap * gather.channels + element.channel;
        const int64_t bit = gather.offset(pixel, element, problem.a.values.element.bits);
        const Value a = problem.gathered_term_at<Value>(problem.a, batch, m, k, bit);
        sum = plus_product(a, load_term<Value>(problem.b, batch, n, k).real, sum);
      }
    }
    write_result<Sum, NeedsOf<Config>>(problem, batch, m, n, {sum, 0},
                                       problem.sum == gemm::Sum::kInteger);
  }
};

}  // namespace fewbits::gemm
