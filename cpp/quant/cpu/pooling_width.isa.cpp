// Pools 8-bit codes that have no inner axis, with the lanes of a vector along the width. The stride
// is 1 or 2. A vector may pass a row's ends: a mask takes out the taps that lie in the padding, and
// the next lines overwrite the results that lie past the end.
#include "quant/cpu/batch.h"
#include "quant/cpu/pooling_lanes.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

template <class Reduction, int kCount, int kStep>
class WidthPooler {
  using Reduce = typename Reduction::template Of<kCount, kStep>;
  using Partial = typename Reduce::Partial;
  static constexpr int kLoaded = kCount * kStep;
  static_assert(kLoaded <= kRowPadding);

 public:
  __attribute__((noinline)) static void run(const PoolingJob& job, int64_t first, int64_t end) {
    const Pooling& p = job.pooling;
    const int64_t width = p.pooled_sizes[2], end_result = end * width;
    // No vector reads further than this from the start of a run's first plane.
    const int64_t reach =
        p.elements() / p.outer + int64_t{p.slides[2].taps} * p.slides[2].dilation + kLoaded;
    const int64_t last_start = p.elements() - reach;
    for_each_run(job, first, end, [&](const Lines& lines) FB_LAMBDA {
      const int64_t start = lines.plane - job.codes;
      if (start >= p.slides[2].padding && start <= last_start &&
          lines.first_result + lines.count * width + kCount <= end_result) {
        return pool(job, lines, 0, lines.count);
      }
      const auto is_near_an_end = [&](int64_t line) FB_LAMBDA {
        return passes_an_end(job, lines, line, end_result);
      };
      int64_t from = 0, to = lines.count;
      while (from < to && is_near_an_end(from)) ++from;
      while (from < to && is_near_an_end(to - 1)) --to;
      // Dilation may let a line in between reach further than its neighbours.
      for (int64_t i = from; i < to && p.slides[1].dilation > 1; ++i) {
        if (is_near_an_end(i)) from = i + 1;
      }
      if (from > 0) pool_carefully(job, lines, 0, from, end_result);
      pool(job, lines, from, to);
      if (to < lines.count) pool_carefully(job, lines, to, lines.count, end_result);
    });
  }

 private:
  static FB_INLINE Taps taps_of(const PoolingJob& job, const Lines& lines, int64_t line) {
    const Pooling& p = job.pooling;
    const int64_t row = p.sizes[2];
    const Window height = lines.heights[line];
    return {lines.plane + height.first * row,
            {lines.depth.count, height.count, p.slides[2].taps},
            {p.slides[0].dilation * (p.sizes[1] * row), p.slides[1].dilation * row,
             p.slides[2].dilation}};
  }

  // Says whether a line's vectors would read outside the tensor, or write another task's results.
  static FB_INLINE bool passes_an_end(const PoolingJob& job, const Lines& lines, int64_t line,
                                      int64_t end_result) {
    const Pooling& p = job.pooling;
    const Taps taps = taps_of(job, lines, line);
    const int64_t width = p.pooled_sizes[2], covered = round_up(width, kCount);
    const int64_t start = taps.first - job.codes - p.slides[2].padding;
    int64_t end = start + covered * kStep;
    FB_UNROLL
    for (int axis = 0; axis < 3; ++axis) end += (taps.counts[axis] - 1) * taps.steps[axis];
    return start < 0 || end > p.elements() ||
           lines.first_result + line * width + covered > end_result;
  }

  static FB_INLINE auto divisors_of(const PoolingJob& job, const Lines& lines, int64_t line,
                                    int64_t w) {
    const float factor = job.pooling.divisor_of(lines.depth, lines.heights[line], {0, 1, 1});
    const float* const columns = job.column_divisors + w;
    return [=](int lane) FB_LAMBDA { return factor * load<Floats>(columns + lane); };
  }

  // The commonest windows have too few taps to pay for the loops over them.
  static FB_INLINE void pool(const PoolingJob& job, const Lines& lines, int64_t from, int64_t to) {
    if constexpr (Reduction::kIsCommon && kIsTuned) {
      const Slide& slide = job.pooling.slides[2];
      if (lines.depth.count == 1 && slide.dilation == 1) {
        if (slide.taps == 2 && !job.is_padded) return pool_as<false, 2>(job, lines, from, to);
        if (slide.taps == 3) return pool_as<true, 3>(job, lines, from, to);
      }
    }
    job.is_padded ? pool_as<true>(job, lines, from, to) : pool_as<false>(job, lines, from, to);
  }

  // If kColumns is not 0, a window is flat and has that many neighbouring columns.
  template <bool kIsPadded, int kColumns = 0>
  __attribute__((noinline)) static void pool_as(const PoolingJob& shared, const Lines& shared_lines,
                                                int64_t from, int64_t to) {
    // A store of bytes could change anything that is not local.
    const PoolingJob job = shared;
    const Lines lines = shared_lines;
    const Reduce reduce(job, {lines.channel, false});
    const int64_t width = job.pooling.pooled_sizes[2], bytes = Reduce::result_bytes(job);
    char* out = static_cast<char*>(job.output) + (lines.first_result + from * width) * bytes;
    for (int64_t line = from; line < to; ++line, out += width * bytes) {
      Taps taps = taps_of(job, lines, line);
      if (kColumns) taps.counts[0] = 1, taps.counts[2] = kColumns, taps.steps[2] = 1;
      if (kIsPadded) taps.first -= job.pooling.slides[2].padding;
      for (int64_t w = 0; w < width; w += kCount, taps.first += kLoaded) {
        const auto source = [&](const uint8_t* row, int64_t offset) FB_LAMBDA {
          if (offset == 0) {
            FB_UNROLL
            for (int i = 0; i < kLoaded; i += 64) prefetch_past(row, job.lead + i);
          }
          return row + offset;
        };
        const uint8_t* const inside = job.inside + w * kStep;
        Partial partial{};
        reduce.template add_all<kIsPadded>(partial, taps, inside, source);
        reduce.finish(partial, divisors_of(job, lines, line, w), out + w * bytes);
      }
    }
  }

  // Returns the codes from that index on, or else a copy of those that the tensor has.
  __attribute__((noinline)) static const uint8_t* readable(const uint8_t* codes, int64_t elements,
                                                           int64_t index, uint8_t* copy) {
    const int64_t start = greater<int64_t>(index, 0), end = lesser(index + kLoaded, elements);
    if (end - start == kLoaded) return codes + index;
    if (start < end) __builtin_memcpy(copy + (start - index), codes + start, end - start);
    return copy;
  }

  __attribute__((noinline)) static void pool_carefully(const PoolingJob& job, const Lines& lines,
                                                       int64_t from, int64_t to,
                                                       int64_t end_result) {
    const Pooling& p = job.pooling;
    const Reduce reduce(job, {lines.channel, false});
    const int64_t width = p.pooled_sizes[2], bytes = Reduce::result_bytes(job);
    const int64_t elements = p.elements();
    for (int64_t line = from; line < to; ++line) {
      const Taps taps = taps_of(job, lines, line);
      for (int64_t w = 0; w < width; w += kCount) {
        uint8_t copy[kLoaded] = {};
        const auto source = [&](const uint8_t* row, int64_t offset) FB_LAMBDA {
          const int64_t index = row - job.codes + w * kStep + offset - p.slides[2].padding;
          return readable(job.codes, elements, index, copy);
        };
        Partial partial{};
        reduce.template add_all<true>(partial, taps, job.inside + w * kStep, source);
        float results[kCount];
        reduce.finish(partial, divisors_of(job, lines, line, w), results);
        const int64_t result = lines.first_result + line * width + w;
        __builtin_memcpy(static_cast<char*>(job.output) + result * bytes, results,
                         lesser<int64_t>(kCount, end_result - result) * bytes);
      }
    }
  }
};

template <class Reduction, int kCount>
FB_INLINE PoolLines loop_for(const PoolingJob& job) {
  return job.pooling.slides[2].stride == 1 ? WidthPooler<Reduction, kCount, 1>::run
                                           : WidthPooler<Reduction, kCount, 2>::run;
}

void pool_along_width(const PoolingJob& job, int64_t first, int64_t end) {
  with_reduction(job, [&](auto reduction) FB_LAMBDA {
    using R = decltype(reduction);
    const bool is_wide = job.pooling.pooled_sizes[2] > R::kRow / 2;
    (is_wide ? loop_for<R, R::kRow>(job) : loop_for<R, R::kRow / 2>(job))(job, first, end);
  });
}

}  // namespace

const PoolLines kPoolAlongWidth = pool_along_width;

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
