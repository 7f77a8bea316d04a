// Says which elements each result of a pooling reads. The tensor is row-major, with the axes
// (outer, depth, height, width, inner), of which the middle three are pooled.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::quant {

// This holds the part of one result's window that lies inside an axis.
struct Window {
  int32_t first, count;
  int32_t padded_count;  // This counts the taps in the padding too.
};

// This says how a window moves along an axis. With no taps it is adaptive.
struct Slide {
  int32_t taps, stride, padding, dilation;

  FB_INLINE Window at(int32_t index, int32_t size, int32_t pooled_size) const {
    if (taps == 0) {
      const int32_t first = int64_t{index} * size / pooled_size;
      const int32_t count = ceil_div(int64_t{index + 1} * size, pooled_size) - first;
      return {first, count, count};
    }
    const int32_t start = index * stride - padding;
    const auto taps_in = [&](int32_t length) FB_LAMBDA {
      return dilation == 1 ? length : ceil_div(length, dilation);
    };
    const int32_t skipped = taps_in(greater(-start, 0));
    return {start + skipped * dilation, lesser(taps, taps_in(size - start)) - skipped,
            lesser(taps, size + padding - start)};
  }
};

struct Pooling {
  int64_t outer, inner;
  int32_t sizes[3], pooled_sizes[3];
  Slide slides[3];
  bool averages;
  bool counts_padding;
  float divisor;  // If it is 0, an average divides by the count of its taps.

  FB_INLINE Window window(int axis, int32_t index) const {
    return slides[axis].at(index, sizes[axis], pooled_sizes[axis]);
  }

  FB_INLINE float divisor_of(Window depth, Window height, Window width) const {
    const int32_t taps = counts_padding
                             ? depth.padded_count * height.padded_count * width.padded_count
                             : depth.count * height.count * width.count;
    return divisor != 0 ? divisor : static_cast<float>(taps);
  }

  FB_INLINE int64_t elements() const { return outer * inner * sizes[0] * sizes[1] * sizes[2]; }
  FB_INLINE int64_t results() const {
    return outer * inner * pooled_sizes[0] * pooled_sizes[1] * pooled_sizes[2];
  }
};

}  // namespace fewbits::quant
