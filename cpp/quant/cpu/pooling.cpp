// Makes the tables of a pooling, and shares the lines of its results out among threads.
#include "quant/cpu/pooling.h"

#include <algorithm>
#include <cmath>

#include "quant/cpu/channel_scales.h"
#include "quant/cpu/tasks.h"

namespace fewbits::quant::cpu {
namespace {

std::vector<Window> windows_of(const Pooling& pooling, int axis) {
  std::vector<Window> windows(pooling.pooled_sizes[axis]);
  for (size_t i = 0; i < windows.size(); ++i) windows[i] = pooling.window(axis, i);
  return windows;
}

// Says whether a vector of neighbouring results finds each of its taps with one load.
bool slides_along_width(const Pooling& p) {
  const Slide& slide = p.slides[2];
  return p.inner == 1 && slide.taps != 0 && slide.stride <= 2 && p.pooled_sizes[2] > 1;
}

std::vector<uint8_t> inside_of(const Pooling& p, const std::vector<Window>& columns) {
  const Slide& slide = p.slides[2];
  const int64_t reach = columns.size() * slide.stride + int64_t{slide.taps} * slide.dilation;
  std::vector<uint8_t> inside(std::max<int64_t>(reach, slide.padding + p.sizes[2]) + kRowPadding);
  std::fill_n(&inside[slide.padding], p.sizes[2], 0xff);
  return inside;
}

std::vector<float> divisors_of(const Pooling& p, const std::vector<Window>& columns) {
  std::vector<float> divisors(columns.size() + kRowPadding, 1);
  for (size_t i = 0; i < columns.size() && p.divisor == 0; ++i) {
    divisors[i] = p.counts_padding ? columns[i].padded_count : columns[i].count;
  }
  return divisors;
}

}  // namespace

void pool(const Pooling& pooling, const Activation& x, int threads) {
  const Operands& operands = x.operands;
  const int64_t channels = x.channels();
  const ChannelScales table(x, 0);
  std::vector<uint8_t> flips(channels);
  for (int64_t i = 0; i < channels; ++i) flips[i] = std::signbit(table.scales[i]) ? 0xff : 0;
  const std::vector<Window> windows[] = {windows_of(pooling, 0), windows_of(pooling, 1),
                                         windows_of(pooling, 2)};
  const bool slides = slides_along_width(pooling);
  const auto inside = slides ? inside_of(pooling, windows[2]) : std::vector<uint8_t>();
  const auto divisors = slides ? divisors_of(pooling, windows[2]) : std::vector<float>();
  const int64_t rows = windows[1][windows[1].size() / 2].count;
  const PoolingJob job{
      pooling,
      x.element(),
      nan_codes_of(x.element()),
      operands.codes,
      operands.output,
      operands.output_type,
      {windows[0].data(), windows[1].data(), windows[2].data()},
      kPoolingLead + rows * pooling.sizes[2] * pooling.inner,
      x.period(),
      channels,
      table.scales,
      table.zeros,
      flips.data(),
      table.are_moderate && !operands.float_zero_points,
      std::min(windows[2].front().count, windows[2].back().count) < pooling.slides[2].taps,
      inside.data(),
      divisors.data()};
  const int64_t work = std::max(pooling.elements(), pooling.results());
  if (pooling.inner == 1 && !slides && pooling.outer >= kLeastPlanes) {
    return share_out(threads, pooling.outer, work / pooling.outer, kLeastPlanes,
                     [&](int64_t first, int64_t end, int) { pool_across_planes(job, first, end); });
  }
  const PoolLines loop =
      slides ? FB_ACTIVE_ISA(kPoolAlongWidth) : FB_ACTIVE_ISA(kPoolAlongChannels);
  const int64_t lines = pooling.outer * pooling.pooled_sizes[0] * pooling.pooled_sizes[1];
  share_out(threads, lines, ceil_div(work, lines), 1,
            [&](int64_t first, int64_t end, int) { loop(job, first, end); });
}

}  // namespace fewbits::quant::cpu
