// Shares the lines of a pooling's results out among threads.
#include "quant/cpu/pooling.h"

#include <algorithm>
#include <cmath>

#include "quant/cpu/channel_scales.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {

void pool(const Pooling& pooling, const Activation& x, int threads) {
  constexpr int64_t kTaskElements = 128 * 1024;
  const Operands& operands = x.operands;
  const int64_t channels = x.channels();
  const ChannelScales table(x, 0);
  std::vector<uint8_t> flips(channels);
  for (int64_t i = 0; i < channels; ++i) flips[i] = std::signbit(table.scales[i]) ? 0xff : 0;
  std::vector<Window> columns(pooling.pooled_sizes[2]);
  for (size_t i = 0; i < columns.size(); ++i) columns[i] = pooling.window(2, i);

  const PoolingJob job{pooling,           x.element(),     nan_codes_of(x.element()),
                       operands.codes,    operands.output, operands.output_type,
                       columns.data(),    x.period(),      channels,
                       table.scales,      table.zeros,     flips.data(),
                       table.are_moderate};
  const int64_t lines = pooling.outer * pooling.pooled_sizes[0] * pooling.pooled_sizes[1];
  const int64_t work = std::max(pooling.elements(), pooling.results());
  const int64_t task = ceil_div(kTaskElements, ceil_div(work, lines));
  const PoolLines pool_lines = FB_ACTIVE_ISA(kPoolLines);
  runtime::parallel_for(std::max(threads, 1), ceil_div(lines, task), [&](int64_t index, int) {
    pool_lines(job, index * task, std::min((index + 1) * task, lines));
  });
}

}  // namespace fewbits::quant::cpu
