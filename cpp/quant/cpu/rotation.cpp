// Rotates a tensor a chunk at a time, in float32.
#include "quant/cpu/level_stages.h"
#include "quant/cpu/pool.h"
#include "quant/cpu/segments.h"
#include "quant/level_recipe.h"

namespace fewbits::quant::cpu {
namespace {

class Rotator {
 public:
  explicit Rotator(const RotationCall& call) : call_(call) {
    for (int run = 1; run <= call.rotation.length; run *= 2) {
      const bool is_used = run == call.rotation.length || (call.length & run) != 0;
      std::vector<float>& factors = factors_.emplace_back(is_used ? std::max(run, kPadding) : 0);
      const float size = Rotation::size_of(run);
      for (size_t i = 0; i < factors.size(); ++i) {
        factors[i] = call.rotation.signs_from(i & (run - 1)) & 1 ? -size : size;
      }
    }
  }

  // Takes elements that start a run, and that lie in one row unless all runs are whole.
  void run(int64_t first, int64_t count) const {
    alignas(64) float values[kChunk + 4 * kPadding];
    for (const int64_t end = first + count; first < end; first += count) {
      const int run = call_.rotation.run_within(end - first);
      count = std::min<int64_t>(end - first, kChunk) / run * run;
      // The stage touches whole vectors, so anything else passes through the buffer.
      const bool is_whole = count % kPadding == 0;
      Values x = values_from(call_.input_type, call_.input, first);
      const Values y = values_from(call_.output_type, call_.output, first);
      if (!is_whole || x.type == FloatType::kFloat64) {
        stages_.widen(x.type, x.data, int(count), values);
        x = {values, FloatType::kFloat32};
      }
      const bool is_direct = is_whole && y.type == FloatType::kFloat32;
      level_stages_.rotate(factors_[__builtin_ctz(run)].data(), run, call_.is_inverse, x, count,
                           is_direct ? static_cast<float*>(y.data) : values);
      if (is_direct) continue;
      if (bytes_of(call_.output_type) == 2) {
        level_stages_.limit(largest_float(call_.output_type), count, values);
      }
      stages_.narrow(y.type, values, int(count), y.data);
    }
  }

 private:
  const RotationCall& call_;
  const Stages& stages_ = FB_ACTIVE_ISA(kStages);
  const LevelStages& level_stages_ = FB_ACTIVE_ISA(kLevelStages);
  // Entry i is for runs of 2^i.
  std::vector<std::vector<float>> factors_;
};

}  // namespace

void rotate(const RotationCall& call, int threads) {
  const Rotator rotator(call);
  const bool is_whole = call.length % call.rotation.length == 0;
  const int64_t elements = call.rows * call.length, length = is_whole ? elements : call.length;
  const int64_t rows = elements / length, parts = ceil_div(length, kTaskElements);
  const int64_t rows_at_once = std::max<int64_t>(kTaskElements / length, 1);
  runtime::parallel_for(threads, ceil_div(rows, rows_at_once) * parts, [&](int64_t task, int) {
    const int64_t first_row = task / parts * rows_at_once, start = task % parts * kTaskElements;
    for (int64_t row = first_row; row < std::min(first_row + rows_at_once, rows); ++row) {
      rotator.run(row * length + start, std::min(kTaskElements, length - start));
    }
  });
}

}  // namespace fewbits::quant::cpu
