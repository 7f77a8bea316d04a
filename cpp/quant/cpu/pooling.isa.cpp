// Pools 8-bit codes. The lanes of a vector run along the channels if those lie innermost, and
// otherwise along the width, where the windows are whole and have a stride of 1 or 2.
#include "quant/cpu/pooling.h"

#include <type_traits>

#include "numeric/cpu/vector.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {
namespace {

template <int kCount>
struct Vectors {
  typedef uint8_t Codes __attribute__((vector_size(kCount)));
  typedef int8_t Signed __attribute__((vector_size(kCount)));
  typedef uint16_t Pairs __attribute__((vector_size(2 * kCount)));
};

template <int kCount>
using CodesOf = typename Vectors<kCount>::Codes;

// Loads every code, or every other one.
template <int kCount, int kStep>
FB_INLINE CodesOf<kCount> load_codes(const uint8_t* from) {
  using Codes = CodesOf<kCount>;
  if constexpr (kStep == 1 || kCount == 1) {
    return load<Codes>(from);
  } else {
    using Pairs = typename Vectors<kCount>::Pairs;
    const Pairs pairs = load<Pairs>(from);
    return __builtin_convertvector(pairs, Codes);
  }
}

// This says where the taps of some neighbouring results are.
struct Taps {
  const uint8_t* first;
  int32_t counts[3];
  int64_t steps[3];

  template <class Visit>
  FB_INLINE void for_each(Visit visit) const {
    const uint8_t* plane = first;
    for (int32_t d = 0; d < counts[0]; ++d, plane += steps[0]) {
      const uint8_t* row = plane;
      for (int32_t h = 0; h < counts[1]; ++h, row += steps[1]) {
        // The commonest windows are too narrow to pay for a loop.
        visit(row);
        if (counts[2] < 2) continue;
        visit(row + steps[2]);
        if (counts[2] < 3) continue;
        visit(row + 2 * steps[2]);
        for (int32_t w = 3; w < counts[2]; ++w) visit(row + w * steps[2]);
      }
    }
  }
};

// This says which results are meant, and where their scales are.
struct Results {
  int64_t first, channel;
  bool has_channel_for_each;
  float divisor;
};

template <class Vector, class Entry>
FB_INLINE Vector entries_of(const Entry* entries, const Results& at) {
  if (at.has_channel_for_each) return load<Vector>(entries + at.channel);
  return entries[at.channel] - Vector{};
}

// Codes become keys that are ordered as their values are, with every NaN at the top.
template <bool kIsInteger>
struct Maximum {
  static constexpr int kWidest = 4 * kLanes, kWide = 16, kNarrow = 8;

  template <int kCount, int kStep>
  static FB_INLINE void run(const PoolingJob& job, const Taps& taps, const Results& at) {
    using Codes = CodesOf<kCount>;
    const uint8_t sign = job.element.is_signed << 7, nan_codes = job.nan_codes;
    const Codes flips = entries_of<Codes>(job.flips, at) ^ sign;
    const auto ordered = [](Codes x) FB_LAMBDA {
      return x ^ (Codes(typename Vectors<kCount>::Signed(x) < 0) & 0x7f);
    };
    Codes most{};
    taps.for_each([&](const uint8_t* tap) FB_LAMBDA {
      const Codes x = load_codes<kCount, kStep>(tap);
      most = greater<Codes>(most, kIsInteger ? x ^ flips : (ordered(x) ^ flips) - nan_codes);
    });
    store(static_cast<uint8_t*>(job.output) + at.first,
          kIsInteger ? most ^ flips : ordered((most + nan_codes) ^ flips));
  }
};

template <bool kIsInteger>
struct Average {
  // A sum is one chain, so several vectors must be in flight.
  static constexpr int kWidest = 4 * kLanes, kWide = 2 * kLanes, kNarrow = kLanes;

  template <int kCount, int kStep>
  static FB_INLINE void run(const PoolingJob& job, const Taps& taps, const Results& at) {
    if (__builtin_expect(!job.is_safe, false)) return sum<kCount, kStep, false>(job, taps, at);
    sum<kCount, kStep, true>(job, taps, at);
  }

 private:
  template <int kCount, int kStep, bool kIsSafe,
            class F = std::conditional_t<kCount == 1, float, Floats>>
  static FB_INLINE void sum(const PoolingJob& job, const Taps& taps, Results at) {
    constexpr int kParts = ceil_div(kCount, kLanes);
    Codec element = job.element;
    element.kind = kIsInteger ? Kind::kInteger : Kind::kMinifloat;
    element.bits = 8, element.fraction = 0;
    Affine<F> affine[kParts];
    F sums[kParts];
    FB_UNROLL
    for (int part = 0; part < kParts; ++part, at.channel += kLanes * at.has_channel_for_each) {
      affine[part] = {entries_of<F>(job.scales, at), entries_of<F>(job.zeros, at)};
      sums[part] = F{};
    }
    taps.for_each([&](const uint8_t* tap) FB_LAMBDA {
      FB_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const F value = decode<F>(element, codes_at<F, kStep>(tap + part * kLanes * kStep));
        const F y = apply_scale(ZeroPoint::kBeforeRounding, value, affine[part]);
        constexpr float kLargest = largest_float(FloatType::kFloat32);
        sums[part] += kIsSafe ? y : keep_finite(y, value, affine[part].scale, kLargest);
      }
    });
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      write(job, at.first + part * kLanes, sums[part] / at.divisor);
    }
  }

  template <class F, int kStep>
  static FB_INLINE IntOf<F> codes_at(const uint8_t* tap) {
    if constexpr (sizeof(F) == 4) {
      return *tap;
    } else if constexpr (kStep == 1) {
      return widen(load<Bytes>(tap));
    } else {
      return widen(load<Halves>(tap)) & 0xff;
    }
  }

  static FB_INLINE void write(const PoolingJob& job, int64_t index, float y) {
    store_float(job.output_type, job.output, index, y);
  }

  static FB_INLINE void write(const PoolingJob& job, int64_t index, Floats y) {
    const FloatType type = job.output_type;
    if (type == FloatType::kFloat32) return store(static_cast<float*>(job.output) + index, y);
    store(static_cast<uint16_t*>(job.output) + index,
          type == FloatType::kFloat16 ? narrow_float16(y) : to_halves(to_bfloat16(y)));
  }
};

// Prefetches the codes in their own order, at the pace at which the results use them up.
class Prefetcher {
 public:
  FB_INLINE Prefetcher(const PoolingJob& job, int64_t first_line) {
    const Pooling& p = job.pooling;
    const int64_t line = p.pooled_sizes[2] * p.inner, row = p.sizes[2] * p.inner;
    pace_ = ceil_div(p.elements() * kUnit, p.results());
    const int64_t lead = 2048 + row * p.window(1, 0).count;
    next_ = reinterpret_cast<uintptr_t>(job.codes) + first_line * line * pace_ / kUnit + lead;
  }

  FB_INLINE void after(int results) {
    for (owed_ += results * pace_; owed_ > 0; owed_ -= kLine * kUnit, next_ += kLine) {
      __builtin_prefetch(reinterpret_cast<void*>(next_), 0, 2);
    }
  }

 private:
  static constexpr int64_t kLine = 64, kUnit = 1 << 16;  // The pace is in fixed point.
  int64_t pace_, owed_ = 0;
  uintptr_t next_;
};

// Works out `count` neighbouring results. The last vector overlaps the one before it.
template <class Reduce, int kStep, int kCount>
FB_INLINE void cover_by(const PoolingJob& job, const Taps& taps, const Results& at, int64_t count,
                        Prefetcher& prefetcher) {
  for (int64_t done = 0; done < count; done += kCount) {
    const int64_t i = lesser(done, count - kCount);
    Taps moved = taps;
    moved.first += i * kStep;
    prefetcher.after(kCount - (done - i));
    Reduce::template run<kCount, kStep>(job, moved,
                                        {at.first + i, at.channel + i * at.has_channel_for_each,
                                         at.has_channel_for_each, at.divisor});
  }
}

template <class Reduce, int kStep>
FB_INLINE void cover(const PoolingJob& job, const Taps& taps, const Results& at, int64_t count,
                     Prefetcher& prefetcher) {
  // A step of 2 loads twice the bytes, which must still fit a register.
  constexpr int kWidest = Reduce::kWidest / kStep, kWide = lesser(Reduce::kWide, kWidest);
  constexpr int kNarrow = Reduce::kNarrow;
  if (count >= kWidest) return cover_by<Reduce, kStep, kWidest>(job, taps, at, count, prefetcher);
  if (count >= kWide) return cover_by<Reduce, kStep, kWide>(job, taps, at, count, prefetcher);
  if (count >= kNarrow) return cover_by<Reduce, kStep, kNarrow>(job, taps, at, count, prefetcher);
  cover_by<Reduce, kStep, 1>(job, taps, at, count, prefetcher);
}

template <class Reduce>
__attribute__((noinline)) void pool_lines_by(const PoolingJob& shared, int64_t first, int64_t end) {
  // A store of bytes could change anything that is not local.
  const PoolingJob job = shared;
  const Pooling& p = job.pooling;
  const Slide& slide = p.slides[2];
  const int32_t width = p.pooled_sizes[2];
  const int64_t row = p.sizes[2] * p.inner, plane = p.sizes[1] * row;
  // These results have whole windows, and take vectors along the width.
  int32_t from = 0, to = 0;
  if (p.inner == 1 && slide.taps != 0 && slide.stride <= 2) {
    while (from < width && job.columns[from].count < slide.taps) ++from;
    for (to = from; to < width && job.columns[to].count == slide.taps;) ++to;
  }
  const bool has_channel_for_each = job.channels > 1 && job.period < p.inner;
  int32_t h = first % p.pooled_sizes[1], d = first / p.pooled_sizes[1] % p.pooled_sizes[0];
  int64_t outer = first / p.pooled_sizes[1] / p.pooled_sizes[0], channel = 0;
  Prefetcher prefetcher(job, first);
  for (int64_t line = first; line < end; ++line) {
    const int64_t start = line * width * p.inner;
    if (job.channels > 1 && (line == first || (d | h) == 0)) {
      channel = start / job.period % job.channels;
    }
    const Window depth = p.window(0, d), height = p.window(1, h);
    const uint8_t* const codes =
        job.codes + (outer * p.sizes[0] + depth.first) * plane + height.first * row;
    // A step of 2 reads one byte past the last tap, which the tensor's last row may lack.
    const bool may_end = outer + 1 == p.outer && slide.stride == 2;
    const int32_t last = to - (may_end && to > from);
    for (int32_t w = 0; w < width;) {
      const Window column = job.columns[w];
      const Taps taps{
          codes + column.first * p.inner,
          {depth.count, height.count, column.count},
          {p.slides[0].dilation * plane, p.slides[1].dilation * row, slide.dilation * p.inner}};
      const Results at{start + w * p.inner, channel, has_channel_for_each,
                       p.divisor_of(depth, height, column)};
      const int32_t run = w == from && last > from ? last - from : 1;
      if (run > 1 && slide.stride == 2) {
        cover<Reduce, 2>(job, taps, at, run, prefetcher);
      } else {
        cover<Reduce, 1>(job, taps, at, run * p.inner, prefetcher);
      }
      w += run;
    }
    if (++h < p.pooled_sizes[1]) continue;
    if (h = 0; ++d == p.pooled_sizes[0]) d = 0, ++outer;
  }
}

void pool_lines(const PoolingJob& job, int64_t first, int64_t end) {
  const bool is_integer = job.element.kind == Kind::kInteger;
  const PoolLines loop = job.pooling.averages ? is_integer ? pool_lines_by<Average<true>>
                                                           : pool_lines_by<Average<false>>
                         : is_integer         ? pool_lines_by<Maximum<true>>
                                              : pool_lines_by<Maximum<false>>;
  loop(job, first, end);
}

}  // namespace

const PoolLines kPoolLines = pool_lines;

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
