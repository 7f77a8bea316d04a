// Shares the lines of a pooling's results out among threads.
#include "quant/cpu/pooling.h"

#include <algorithm>
#include <cmath>

#include "quant/activations.h"
#include "runtime/threads.h"

namespace fewbits::quant::cpu {

void pool(const Pooling& pooling, const Activation& x, int threads) {
  constexpr int64_t kTaskElements = 128 * 1024;
  const Operands& operands = x.operands;
  const int64_t channels = x.channels();
  std::vector<float> scales(channels, 1), zeros(channels);
  std::vector<uint8_t> flips(channels);
  const float safe =
      safe_scale(x.element(), operands.float_zero_points, largest_float(FloatType::kFloat32));
  bool is_safe = true;
  for (int64_t i = 0; i < channels && operands.scales; ++i) {
    scales[i] = reinterpret_cast<const float*>(operands.scales)[i];
    flips[i] = std::signbit(scales[i]) ? 0xff : 0;
    is_safe &= magnitude(scales[i]) < safe;
    if (!operands.zero_points) continue;
    zeros[i] = load_zero(x.element(), operands, operands.float_zero_points, i);
  }
  std::vector<Window> columns(pooling.pooled_sizes[2]);
  for (size_t i = 0; i < columns.size(); ++i) columns[i] = pooling.window(2, i);

  const PoolingJob job{pooling,        x.element(),     nan_codes_of(x.element()),
                       operands.codes, operands.output, operands.output_type,
                       columns.data(), x.period(),      channels,
                       scales.data(),  zeros.data(),    flips.data(),
                       is_safe};
  const int64_t lines = pooling.outer * pooling.pooled_sizes[0] * pooling.pooled_sizes[1];
  const int64_t work = std::max(pooling.elements(), pooling.results());
  const int64_t task = ceil_div(kTaskElements, ceil_div(work, lines));
  const PoolLines pool_lines = FB_ACTIVE_ISA(kPoolLines);
  runtime::parallel_for(std::max(threads, 1), ceil_div(lines, task), [&](int64_t index, int) {
    pool_lines(job, index * task, std::min((index + 1) * task, lines));
  });
}

}  // namespace fewbits::quant::cpu
