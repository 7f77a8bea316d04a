// This kernel pools an activation. A thread works out a span of neighbouring results.
//
// If the channels lie innermost, the span runs along them, and each tap is one vector load. Under
// kSlidesAlongRows it runs along the width, and all the taps of a row come from one vector load and
// a few bytes on either side. For maxima a thread has a band of kRows such spans, one below the
// other, and reads the rows that their windows share only once. Memory is then the bound.
#pragma once

#include "expression/operations.h"
#include "quant/cuda/channel_scales.cuh"

namespace fewbits::quant::cuda {

// Codes become keys that are ordered as their values are, with every NaN at the top. Each key has
// 16 bits of a word, where it counts as a float16, since pairs of those take one instruction.
template <class Config>
class Maximum {
 public:
  static constexpr int kSpan = Config::kSpan, kWords = Words<kSpan>::kCount;
  static constexpr uint32_t kOnes = 0x01010101, kEven = 0x00ff00ff;

  Maximum() = default;
  FB_INLINE explicit Maximum(const Scales<typename Config::Form, kSpan>& scales) {
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) flips_.insert(i, 8, bits_of(scales[i].scale) < 0 ? 0xff : 0);
    FB_UNROLL
    for (uint32_t& word : flips_.words) word ^= 0x80 * kOnes * Config::Form::element().is_signed;
  }

  // A tap in the padding repeats one of the window's own, so it changes nothing.
  template <class Exists>
  FB_INLINE void take(const Words<kSpan>& codes, Exists) {
    FB_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) {
      const uint32_t word = ordered(codes.words[i / 2]) ^ flips_.words[i / 2];
      raise(i, turned(word >> i % 2 * 8 & kEven, -Config::kNanCodes));
    }
    is_empty_ = false;
  }

  FB_INLINE void take(const Maximum& other) {
    FB_UNROLL
    for (int i = 0; i < 2 * kWords; ++i) raise(i, other.most_[i]);
    is_empty_ = false;
  }

  FB_INLINE Words<kSpan> result() const {
    Words<kSpan> codes;
    FB_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const uint32_t word = turned(most_[2 * i], Config::kNanCodes) |
                            turned(most_[2 * i + 1], Config::kNanCodes) << 8;
      codes.words[i] = ordered(word ^ flips_.words[i]);
    }
    return codes;
  }

 private:
  FB_INLINE void raise(int i, uint32_t keys) {
    if (!is_empty_) asm("max.f16x2 %0, %0, %1;" : "+r"(keys) : "r"(most_[i]));
    most_[i] = keys;
  }

  // Orders a float's codes as two's complement does. It is its own inverse.
  static FB_INLINE uint32_t ordered(uint32_t word) {
    return Config::kNanCodes ? word ^ (word >> 7 & kOnes) * 0x7f : word;
  }

  static FB_INLINE uint32_t turned(uint32_t keys, int by) {
    return by ? (keys + (by & 0xff) * 0x10001) & kEven : keys;
  }

  Words<kSpan> flips_;
  uint32_t most_[2 * kWords] = {};
  bool is_empty_ = Config::kRows > 1;  // Only in a band does the compiler always know this.
};

template <class Config, bool kIsModerate>
struct Sum {
  static constexpr int kSpan = Config::kSpan;
  const Scales<typename Config::Form, kSpan>& scales;
  float (&sums)[kSpan];

  template <class Exists>
  FB_INLINE void take(const Words<kSpan>& codes, Exists exists) {
    float values[kSpan];
    scales.template decode<kIsModerate>(codes, values);
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) sums[i] = exists(i) ? sums[i] + values[i] : sums[i];
  }
};

// Knows the windows of one thread's spans.
template <class Config>
class Windows {
 public:
  using Index = typename Config::Index;
  static constexpr int kSpan = Config::kSpan, kRows = Config::kRows;

  // `index` counts results as if each band were one row.
  FB_INLINE Windows(const PoolingArguments& all, Index index) : p_(all.pooling), result_(index) {
    const Index lane = Config::kSlidesAlongRows ? 0 : all.inner.take_remainder(index);
    column_ = all.columns.take_remainder(index);
    row_ = all.bands.take_remainder(index) * kRows;
    width_ = window<2>(column_), height_ = window<1>(row_), depth_ = {0, 1, 1};
    inner_ = Config::kSlidesAlongRows ? 1 : p_.inner;
    if (kRows > 1)
      result_ = (index * p_.pooled_sizes[1] + row_) * row_results() + column_ * inner_ + lane;
    if (Config::kHasDepth) depth_ = window<0>(all.planes.take_remainder(index));
    plane_ = index * (Config::kHasDepth ? p_.sizes[0] : 1);
    codes_ = all.x.codes + lane;
  }

  FB_INLINE Index result(int row = 0) const { return result_ + row * row_results(); }
  FB_INLINE bool has_result(int row) const { return row == 0 || row_ + row < p_.pooled_sizes[1]; }

  // Hands the first span's taps to `reduce` in row-major order.
  template <class Reduce>
  FB_INLINE void visit(Reduce& reduce) const {
    for_each_tap<0>(depth_, [&](int d, bool has_plane) {
      for_each_tap<1>(height_,
                      [&](int h, bool has_row) { visit_row(d, h, has_plane && has_row, reduce); });
    });
  }

  // Hands it the taps in one of the band's rows. A row in the padding repeats the nearest.
  template <class Reduce>
  FB_INLINE void visit_band_row(int row, Reduce& reduce) const {
    constexpr Slide kSlide = Config::kSlides[1];
    const int h = row_ * kSlide.stride - kSlide.padding + row;
    visit_row(0, lesser(greater(h, 0), p_.sizes[1] - 1), true, reduce);
  }

  FB_INLINE float divisor(int i) const {
    return p_.divisor_of(depth_, height_,
                         Config::kSlidesAlongRows ? window<2>(column_ + i) : width_);
  }

 private:
  FB_INLINE Index row_results() const { return p_.pooled_sizes[2] * inner_; }

  template <class Reduce>
  FB_INLINE void visit_row(int d, int h, bool exists, Reduce& reduce) const {
    const Index row = ((plane_ + d) * p_.sizes[1] + h) * p_.sizes[2];
    if constexpr (Config::kSlidesAlongRows) {
      slide_along(codes_ + row, exists, reduce);
    } else {
      for_each_tap<2>(width_, [&](int w, bool has_column) {
        Words<kSpan> codes;
        codes.load(codes_ + (row + w) * inner_);
        reduce.take(codes, [&](int) { return exists && has_column; });
      });
    }
  }

  template <int kAxis>
  FB_INLINE Window window(int index) const {
    constexpr Slide kSlide = Config::kSlides[kAxis];
    return kSlide.at(index, p_.sizes[kAxis], p_.pooled_sizes[kAxis]);
  }

  // A short window repeats its last tap and says that it does not exist, so no load has a branch.
  template <int kAxis, class Body>
  static FB_INLINE void for_each_tap(Window own, Body body) {
    constexpr Slide kSlide = Config::kSlides[kAxis];
    if constexpr (kSlide.taps > 0 && kSlide.taps <= (kAxis == 2 ? 7 : 3)) {
      FB_UNROLL
      for (int i = 0; i < kSlide.taps; ++i) {
        const int tap = i == 0 ? 0 : lesser(i, own.count - 1);
        body(own.first + tap * kSlide.dilation, i == 0 || i < own.count);
      }
    } else if constexpr (kAxis == 2) {
      // A long window keeps several loads in flight all the same.
      constexpr int kBatch = 8;
      FB_NO_UNROLL
      for (int done = 0; done < own.count; done += kBatch) {
        FB_UNROLL
        for (int i = done; i < done + kBatch; ++i) {
          body(own.first + lesser(i, own.count - 1) * kSlide.dilation, i < own.count);
        }
      }
    } else {
      FB_NO_UNROLL
      for (int i = 0; i < own.count; ++i) body(own.first + i * kSlide.dilation, true);
    }
  }

  template <class Reduce>
  FB_INLINE void slide_along(const uint8_t* row, bool exists, Reduce& reduce) const {
    constexpr Slide kSlide = Config::kSlides[2];
    constexpr int kOwn = kSpan * kSlide.stride;
    const int start = column_ * kSlide.stride, size = p_.sizes[2];
    Words<kOwn> own;
    own.load(row + start);
    FB_UNROLL
    for (int tap = 0; tap < kSlide.taps; ++tap) {
      const auto place = [&](int i) { return i * kSlide.stride + tap - kSlide.padding; };
      const auto is_own = [&](int i) { return place(i) >= 0 && place(i) < kOwn; };
      const auto nearest = [&](int i) { return lesser(greater(start + place(i), 0), size - 1); };
      Words<kSpan> codes;
      FB_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        const uint32_t source = is_own(i) ? own.words[place(i) / 4] : row[nearest(i)];
        const uint32_t byte = 4 + (is_own(i) ? place(i) % 4 : 0), shift = i % 4 * 4;
        uint32_t& word = codes.words[i / 4];
        word = __byte_perm(word, source, (0x3210 & ~(0xf << shift)) | byte << shift);
      }
      reduce.take(codes,
                  [&](int i) { return exists && (is_own(i) || nearest(i) == start + place(i)); });
    }
  }

  const Pooling& p_;
  Window depth_, height_, width_;
  int row_, column_;
  Index result_, inner_, plane_;
  const uint8_t* codes_;
};

template <class Config, class Index>
FB_INLINE void average(const PoolingArguments& all, Index result, const Windows<Config>& windows,
                       const Scales<typename Config::Form, Config::kSpan>& scales) {
  constexpr int kSpan = Config::kSpan;
  float sums[kSpan] = {}, means[kSpan];
  if (__builtin_expect(scales.is_moderate(), true)) {
    Sum<Config, true> sum{scales, sums};
    windows.visit(sum);
  } else {
    keep_branch();
    Sum<Config, false> sum{scales, sums};
    windows.visit(sum);
  }
  if constexpr (Config::kSlidesAlongRows &&
                Config::kSlides[2].padding + Config::kSlides[2].taps > Config::kSlides[2].stride) {
    // The windows at a row's ends may be short.
    FB_UNROLL
    for (int i = 0; i < kSpan; ++i) means[i] = sums[i] / windows.divisor(i);
  } else {
    expression::divide_each(sums, windows.divisor(0), means);
  }
  if constexpr (kSpan == 1) {
    store_float(Config::kOutput, all.output, result, means[0]);
  } else {
    Span<Config::kOutput, kSpan> y;
    y.assign(means);
    if constexpr (Config::kTradesHalves) {
      y.write_with_neighbour(all.output, result);
    } else {
      y.write(all.output, result, true, kSpan);
    }
  }
}

// The results are stored last, so that every load can start before the first maximum is known.
template <class Config>
FB_INLINE void maximize(const PoolingArguments& all, const Windows<Config>& windows,
                        const Maximum<Config>& blank) {
  constexpr int kRows = Config::kRows;
  Maximum<Config> most[kRows];
  FB_UNROLL
  for (Maximum<Config>& each : most) each = blank;
  if constexpr (kRows == 1) {
    windows.visit(most[0]);
  } else {
    constexpr int kTaps = Config::kSlides[1].taps, kStride = Config::kSlides[1].stride;
    FB_UNROLL
    for (int row = 0; row < (kRows - 1) * kStride + kTaps; ++row) {
      Maximum<Config> own = blank;
      windows.visit_band_row(row, own);
      FB_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (row >= i * kStride && row < i * kStride + kTaps) most[i].take(own);
      }
    }
  }
  FB_UNROLL
  for (int i = 0; i < kRows; ++i) {
    if (windows.has_result(i))
      most[i].result().store(static_cast<uint8_t*>(all.output) + windows.result(i));
  }
}

template <class Config>
FB_INLINE void pool(const PoolingArguments& all) {
  using Index = typename Config::Index;
  const Index index = (Index(blockIdx.x) * kThreads + threadIdx.x) * Config::kSpan;
  if (index >= Index(all.indices)) return;
  const Windows<Config> windows(all, index);
  Scales<typename Config::Form, Config::kSpan> scales;
  scales.load(all.x, windows.result());
  if constexpr (Config::kAverages) {
    average<Config>(all, index, windows, scales);
  } else {
    maximize(all, windows, Maximum<Config>(scales));
  }
}

}  // namespace fewbits::quant::cuda
