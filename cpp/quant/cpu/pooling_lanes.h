// These take the maxima and the averages of kCount windows at once, whose taps lie kStep codes
// apart. Only the *.isa.cpp files of pooling include this.
#pragma once

#include <type_traits>

#include "numeric/cpu/vector.h"
#include "quant/cpu/pooling.h"
#include "quant/cpu/prefetch.h"

namespace fewbits::quant::cpu::FEWBITS_ISA {

template <class Lane, int kCount>
struct Vector {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
};

template <class Lane, int kCount>
using VectorOf = typename Vector<Lane, kCount>::Type;

// This says where the taps of the first window are.
struct Taps {
  const uint8_t* first;
  int32_t counts[3];
  int64_t steps[3];

  template <class Visit>
  FB_INLINE void for_each_row(Visit visit) const {
    const uint8_t* plane = first;
    int32_t planes = counts[0];
    do {
      const uint8_t* row = plane;
      int32_t rows = counts[1];
      do visit(row), row += steps[1];
      while (--rows);
      plane += steps[0];
    } while (--planes);
  }

  // Visits each tap's distance from the start of its row.
  template <class Visit>
  FB_INLINE void for_each_column(Visit visit) const {
    // The commonest windows are too narrow to pay for a loop.
    visit(0);
    if (counts[2] < 2) return;
    // Knowing that no later tap is at 0 spares a visitor its tests for the first.
    if (steps[2] <= 0) __builtin_unreachable();
    visit(steps[2]);
    if (counts[2] < 3) return;
    visit(2 * steps[2]);
    for (int32_t w = 3; w < counts[2]; ++w) visit(w * steps[2]);
  }
};

// A store that misses holds up all those behind it, so its line is fetched this many bytes ahead.
static constexpr int kStoreLead = 2048;

// This says where the windows' scales are.
struct Channels {
  int64_t first;
  bool differ;

  template <class Entries, class Entry>
  FB_INLINE Entries entries(const Entry* table, int lane = 0) const {
    return differ ? load<Entries>(table + first + lane) : table[first] - Entries{};
  }
};

// Codes become keys that are ordered as their values are, with every NaN at the top.
template <bool kIsInteger, int kCount, int kStep = 1>
class Maximum {
  using Codes = VectorOf<uint8_t, kCount>;
  using Signed = VectorOf<int8_t, kCount>;
  using Pairs = VectorOf<uint16_t, ceil_div(kCount, 2)>;

 public:
  // With a step of 2 these also hold the keys in between, which are dropped only at the end.
  struct Partial {
    Codes keys[kStep];
  };

  FB_INLINE Maximum(const PoolingJob& job, Channels channels)
      : flips_(channels.entries<Codes>(job.flips) ^ uint8_t(job.element.is_signed << 7)),
        nans_(Codes{} + uint8_t(job.nan_codes)) {}

  static FB_INLINE int result_bytes(const PoolingJob&) { return 1; }

  FB_INLINE void add(Partial& most, const uint8_t* tap) const {
    FB_UNROLL
    for (int i = 0; i < kStep; ++i) most.keys[i] = greater<Codes>(most.keys[i], keys_at(tap, i));
  }

  // Reads each tap at source(row, offset). With padding, it leaves out those whose byte of `inside`
  // is 0. Any order will do, so a column at a time needs its mask only once.
  template <bool kIsPadded, class Source>
  FB_INLINE void add_all(Partial& most, const Taps& taps, const uint8_t* inside,
                         Source source) const {
    // Under a step of 2, the keys in between are those of the next column.
    const bool takes_two = kStep == 2 && taps.steps[2] == 1;
    int64_t offset = 0;
    for (int32_t left = taps.counts[2]; left > 0; left -= 1 + takes_two) {
      Partial column{};
      taps.for_each_row([&](const uint8_t* row) FB_LAMBDA { add(column, source(row, offset)); });
      FB_UNROLL
      for (int i = 0; i < kStep; ++i) {
        Codes keys = column.keys[i];
        if (kIsPadded) keys &= load<Codes>(inside + offset + i * kCount);
        if (takes_two && left > 1) keys = greater<Codes>(keys, Codes(bit_cast<Pairs>(keys) >> 8));
        most.keys[i] = greater<Codes>(most.keys[i], keys);
      }
      offset += taps.steps[2] + takes_two;
    }
  }

  template <class Divisors>
  FB_INLINE void finish(const Partial& most, Divisors, void* out) const {
    prefetch_past(out, kStoreLead);
    FB_UNROLL
    for (int i = 0; i < kStep; ++i) {
      const Codes keys = most.keys[i];
      const Codes codes = kIsInteger ? keys ^ flips_ : ordered((keys + nans_) ^ flips_);
      if constexpr (kStep == 1) {
        store(out, codes);
      } else {
        using Half = VectorOf<uint8_t, kCount / 2>;
        store(static_cast<uint8_t*>(out) + i * kCount / 2,
              __builtin_convertvector(bit_cast<Pairs>(codes), Half));
      }
    }
  }

 private:
  static FB_INLINE Codes ordered(Codes x) { return x ^ (Codes(Signed(x) < 0) & 0x7f); }

  FB_INLINE Codes keys_at(const uint8_t* tap, int part) const {
    const Codes x = load<Codes>(tap + part * kCount);
    return kIsInteger ? x ^ flips_ : (ordered(x) ^ flips_) - nans_;
  }

  const Codes flips_, nans_;
};

// Integers under usual scales have a shorter way to their values.
enum class Decoding { kUsualIntegers, kIntegers, kMinifloats };

template <Decoding kDecoding, int kCount, int kStep = 1>
class Average {
  using F = std::conditional_t<kCount == 1, float, Floats>;
  static constexpr int kParts = ceil_div(kCount, kLanes);

 public:
  struct Partial {
    F sums[kParts];
  };

  FB_INLINE Average(const PoolingJob& job, Channels channels)
      : job_(job),
        anchor_(bits_of(integer::anchor<F>()) | splat_int<F>(job.element.is_signed << 7)) {
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      affine_[part] = {channels.entries<F>(job.scales, part * kLanes),
                       channels.entries<F>(job.zeros, part * kLanes)};
      // One exact subtraction then takes away both the anchor and the zero point.
      if (kDecoding == Decoding::kUsualIntegers) affine_[part].zero += bit_cast<F>(anchor_);
    }
  }

  static FB_INLINE int result_bytes(const PoolingJob& job) { return bytes_of(job.output_type); }

  FB_INLINE void add(Partial& total, const uint8_t* tap) const {
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) total.sums[part] += values_at(tap, part);
  }

  // It takes what Maximum::add_all does, and adds in row-major order.
  template <bool kIsPadded, class Source>
  FB_INLINE void add_all(Partial& total, const Taps& taps, const uint8_t* inside,
                         Source source) const {
    taps.for_each_row([&](const uint8_t* row) FB_LAMBDA {
      taps.for_each_column([&](int64_t offset) FB_LAMBDA {
        const uint8_t* const tap = source(row, offset);
        if (!kIsPadded) return add(total, tap);
        FB_UNROLL
        for (int part = 0; part < kParts; ++part) {
          F& sum = total.sums[part];
          sum = codes_at(inside + offset, part) != 0 ? sum + values_at(tap, part) : sum;
        }
      });
    });
  }

  // divisors(lane) gives those of the windows from that one on.
  template <class Divisors>
  FB_INLINE void finish(const Partial& total, Divisors divisors, void* out) const {
    FB_UNROLL
    for (int part = 0; part < kParts; ++part) {
      write(out, part * kLanes, total.sums[part] / divisors(part * kLanes));
    }
  }

 private:
  static FB_INLINE IntOf<F> codes_at(const uint8_t* tap, int part) {
    if constexpr (kCount == 1) {
      return *tap;
    } else if constexpr (kStep == 1) {
      return widen(load<Bytes>(tap + part * kLanes));
    } else {
      return widen(load<Halves>(tap + 2 * part * kLanes)) & 0xff;
    }
  }

  FB_INLINE F values_at(const uint8_t* tap, int part) const {
    constexpr ZeroPoint kMode = ZeroPoint::kBeforeRounding;
    if constexpr (kDecoding == Decoding::kUsualIntegers) {
      return apply_scale(kMode, bit_cast<F>(codes_at(tap, part) ^ anchor_), affine_[part]);
    }
    Codec element = job_.element;
    element.kind = kDecoding == Decoding::kIntegers ? Kind::kInteger : Kind::kMinifloat;
    element.bits = 8, element.fraction = 0;
    const F value = decode<F>(element, codes_at(tap, part));
    const F y = apply_scale(kMode, value, affine_[part]);
    constexpr float kLargest = largest_float(FloatType::kFloat32);
    return job_.is_usual ? y : keep_finite(y, value, affine_[part].scale, kLargest);
  }

  FB_INLINE void write(void* out, int index, float y) const {
    store_float(job_.output_type, out, index, y);
  }

  FB_INLINE void write(void* out, int index, Floats y) const {
    const FloatType type = job_.output_type;
    prefetch_past(out, kStoreLead + 4 * index);
    if (type == FloatType::kFloat32) return store(static_cast<float*>(out) + index, y);
    store(static_cast<uint16_t*>(out) + index,
          type == FloatType::kFloat16 ? narrow_float16(y) : to_halves(to_bfloat16(y)));
  }

  const PoolingJob& job_;
  const IntOf<F> anchor_;
  Affine<F> affine_[kParts];
};

// These name a reduction apart from its count of windows. Along the channels that is the widest of
// three that fits, and along a row it is kRow or half of that.
template <bool kIsInteger>
struct Maxima {
  template <int kCount, int kStep = 1>
  using Of = Maximum<kIsInteger, kCount, kStep>;
  static constexpr int kWidest = 4 * kLanes, kWide = 16, kNarrow = 8, kRow = kWidest;
  static constexpr bool kIsCommon = kIsInteger;
};

template <Decoding kDecoding>
struct Averages {
  template <int kCount, int kStep = 1>
  using Of = Average<kDecoding, kCount, kStep>;
  // A sum is one chain, so several vectors must be in flight.
  static constexpr int kWidest = 4 * kLanes, kWide = 2 * kLanes, kNarrow = kLanes, kRow = kWide;
  static constexpr bool kIsCommon = kDecoding == Decoding::kUsualIntegers;
};

// Calls run(reduction) with the one that the job needs.
template <class Run>
FB_INLINE void with_reduction(const PoolingJob& job, Run run) {
  const bool is_integer = job.element.kind == Kind::kInteger;
  if (!job.pooling.averages) return is_integer ? run(Maxima<true>{}) : run(Maxima<false>{});
  if (!is_integer) return run(Averages<Decoding::kMinifloats>{});
  job.is_usual ? run(Averages<Decoding::kUsualIntegers>{}) : run(Averages<Decoding::kIntegers>{});
}

// This is a run of lines that differ only in their height.
struct Lines {
  const uint8_t* plane;  // Their first taps lie in this plane.
  Window depth;
  const Window* heights;
  int64_t count, first_result, channel;
};

template <class Visit>
FB_INLINE void for_each_run(const PoolingJob& job, int64_t first, int64_t end, Visit visit) {
  const Pooling& p = job.pooling;
  const int64_t plane = p.sizes[1] * (p.sizes[2] * p.inner);
  int32_t h = first % p.pooled_sizes[1], d = first / p.pooled_sizes[1] % p.pooled_sizes[0];
  int64_t outer = first / p.pooled_sizes[1] / p.pooled_sizes[0];
  for (int64_t count; first < end; first += count, h = 0) {
    count = lesser<int64_t>(p.pooled_sizes[1] - h, end - first);
    const int64_t result = first * p.pooled_sizes[2] * p.inner;
    const Window depth = job.windows[0][d];
    visit(Lines{job.codes + (outer * p.sizes[0] + depth.first) * plane, depth, job.windows[1] + h,
                count, result, job.channels > 1 ? result / job.period % job.channels : 0});
    if (++d == p.pooled_sizes[0]) d = 0, ++outer;
  }
}

}  // namespace fewbits::quant::cpu::FEWBITS_ISA
