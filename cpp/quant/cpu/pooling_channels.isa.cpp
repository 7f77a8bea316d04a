// Pools 8-bit codes with the lanes of a vector along the inner axis. It takes any windows.
#include "quant/cpu/pooling_lanes.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

template <class Reduction, int kCount>
__attribute__((noinline)) void pool_lines(const PoolingJob& shared, int64_t first, int64_t end) {
  using Reduce = typename Reduction::template Of<kCount>;
  // A store of bytes could change anything that is not local.
  const PoolingJob job = shared;
  const Pooling& p = job.pooling;
  const int64_t row = p.sizes[2] * p.inner, bytes = Reduce::result_bytes(job);
  const bool channels_differ = job.channels > 1 && job.period < p.inner;
  Taps taps{};
  taps.steps[0] = p.slides[0].dilation * (p.sizes[1] * row);
  taps.steps[1] = p.slides[1].dilation * row, taps.steps[2] = p.slides[2].dilation * p.inner;
  // Memory is quickest in one stream, so the codes are fetched in their own order, some at each
  // tap.
  const double per_result = double(p.elements()) / p.results();
  int64_t most_taps = 1;
  for (int axis = 0; axis < 3; ++axis)
    most_taps *= job.windows[axis][p.pooled_sizes[axis] / 2].count;
  const int64_t pace = kCount * per_result / most_taps + 0.99;
  for_each_run(job, first, end, [&](const Lines& lines) FB_LAMBDA {
    char* out = static_cast<char*>(job.output) + lines.first_result * bytes;
    taps.counts[0] = lines.depth.count;
    for (int64_t line = 0; line < lines.count; ++line) {
      const Window height = lines.heights[line];
      taps.counts[1] = height.count;
      const int64_t result = lines.first_result + line * p.pooled_sizes[2] * p.inner;
      int64_t ahead = job.lead + int64_t(result * per_result);
      for (int32_t w = 0; w < p.pooled_sizes[2]; ++w, out += p.inner * bytes) {
        const Window column = job.windows[2][w];
        const float divisor = p.divisor_of(lines.depth, height, column);
        taps.counts[2] = column.count;
        for (int64_t done = 0; done < p.inner; done += kCount) {
          // The last vector overlaps the one before it.
          const int64_t i = lesser(done, p.inner - kCount);
          const Reduce reduce(job, {lines.channel + i * channels_differ, channels_differ});
          typename Reduce::Partial partial{};
          taps.first = lines.plane + height.first * row + column.first * p.inner + i;
          taps.for_each_row([&](const uint8_t* start) FB_LAMBDA {
            taps.for_each_column([&](int64_t offset) FB_LAMBDA {
              if (kCount > 1) prefetch_past(job.codes, ahead += pace);
              reduce.add(partial, start + offset);
            });
          });
          reduce.finish(partial, [&](int) FB_LAMBDA { return divisor; }, out + i * bytes);
        }
      }
    }
  });
}

void pool_along_channels(const PoolingJob& job, int64_t first, int64_t end) {
  with_reduction(job, [&](auto reduction) FB_LAMBDA {
    using R = decltype(reduction);
    const int64_t inner = job.pooling.inner;
    if (inner >= R::kWidest) return pool_lines<R, R::kWidest>(job, first, end);
    if (inner >= R::kWide) return pool_lines<R, R::kWide>(job, first, end);
    if (inner >= R::kNarrow) return pool_lines<R, R::kNarrow>(job, first, end);
    pool_lines<R, 1>(job, first, end);
  });
}

}  // namespace

const PoolLines kPoolAlongChannels = pool_along_channels;

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
