// The phases of a strided data gradient, or of a transposed convolution.
//
// Along an axis with the divisor s, a position p meets only every s-th tap, and which ones depends
// on p % s alone. So the pixels fall into phases, and a tile takes pixels of one phase. Its steps
// along K are then only those of that phase's taps, and a tap's channels fill whole steps.
//
// Every phase has as many rows as the largest. A row that is past the image's edge is not stored.
#pragma once

#include "gemm/problem.h"

namespace fewbits::gemm {

template <class Config>
class Phases {
  static constexpr Gather kGather = Config::pin(Problem{}).gather;

  // Device code can read a member of kGather only in a constant expression.
  template <int kAxis>
  struct Along {
    static constexpr int32_t kTaps = kGather.axes[kAxis].taps, kOrigin = kGather.axes[kAxis].origin;
    static constexpr int32_t kTapStep = kGather.axes[kAxis].tap_step;
    static constexpr int32_t kDivisor = kGather.axes[kAxis].divisor;

    // The taps of one phase are this far apart.
    static FB_INLINE constexpr int32_t period() {
      int32_t taps = 1;
      while (taps * kTapStep % kDivisor) ++taps;
      return taps;
    }

    // Returns kTaps if the phase has none.
    static FB_INLINE int32_t first_tap(int32_t phase) {
      constexpr int32_t kCount = lesser(period(), kTaps);
      int32_t found = kTaps;
      FB_UNROLL
      for (int32_t tap = 0; tap < kCount; ++tap) {
        if ((phase + kOrigin + tap * kTapStep) % kDivisor == 0) found = tap;
      }
      return found;
    }

    // Returns the least distance from a row's position to a pixel that it reads.
    static FB_INLINE constexpr int32_t least_shift() {
      const int32_t least = kOrigin + lesser((kTaps - 1) * kTapStep, 0);
      return least > 0 ? ceil_div(least, kDivisor) : least / kDivisor;
    }
  };

  template <class Body>
  static FB_INLINE void from_the_last_axis(Body body) {
    body(Along<2>{}, 2), body(Along<1>{}, 1), body(Along<0>{}, 0);
  }

 public:
  static constexpr int kCount = Along<0>::kDivisor * Along<1>::kDivisor * Along<2>::kDivisor;

  FB_INLINE explicit Phases(int32_t phase) {
    from_the_last_axis([&](auto along, int axis) {
      own_[axis] = Gather::take_digit(phase, along.kDivisor);
      first_tap_[axis] = tap_[axis] = along.first_tap(own_[axis]);
    });
  }

  static FB_INLINE int32_t rows(const Problem& problem) {
    uint32_t pixels = 1, in_phase = 1;
    for (const GatherAxis& axis : problem.gather.axes) {
      pixels *= axis.positions, in_phase *= positions(axis);
    }
    return problem.m / pixels * in_phase;
  }

  FB_INLINE int32_t taps() const {
    int32_t count = 1;
    from_the_last_axis([&](auto along, int axis) {
      constexpr int32_t kPeriod = decltype(along)::period();
      count *= ceil_div(along.kTaps - first_tap_[axis], kPeriod);
    });
    return count;
  }

  // A main loop needs a step, so a phase with no taps takes one whose patches are all padding.
  FB_INLINE int32_t steps(const Gather& gather) const {
    return greater(taps() * steps_of_tap(gather), 1);
  }

  // Returns the place along all of K of the phase's next step.
  FB_INLINE int32_t take_step(const Gather& gather) {
    if (taps() == 0) return 0;
    const int32_t tap = (tap_[0] * Along<1>::kTaps + tap_[1]) * Along<2>::kTaps + tap_[2];
    const int32_t step = tap * steps_of_tap(gather) + step_in_tap_;
    bool carries = ++step_in_tap_ == steps_of_tap(gather);
    if (carries) step_in_tap_ = 0;
    from_the_last_axis([&](auto along, int axis) {
      constexpr int32_t kPeriod = decltype(along)::period();
      if (carries) tap_[axis] += kPeriod;
      carries = tap_[axis] >= along.kTaps;
      if (carries) tap_[axis] = first_tap_[axis];
    });
    return step;
  }

  // Returns the pixel of one of the phase's rows.
  FB_INLINE Pixel pixel(const Gather& gather, int32_t row) const {
    Pixel found = place(gather, row);
    FB_UNROLL
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      found.position[axis] = found.position[axis] * gather.axes[axis].divisor + own_[axis];
    }
    return found;
  }

  // Returns that pixel's row of D, or -1 if there is none.
  FB_INLINE int32_t row_of_d(const Gather& gather, int32_t row, int32_t end_row) const {
    const Pixel found = pixel(gather, row);
    uint32_t index = found.image;
    bool is_inside = row < end_row;
    FB_UNROLL
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      is_inside &= found.position[axis] < gather.axes[axis].positions;
      index = index * gather.axes[axis].positions + found.position[axis];
    }
    return is_inside ? static_cast<int32_t>(index) : -1;
  }

  // TMA walks over the positions of one phase. With no taps it starts past the last image.
  template <class Coord>
  FB_INLINE Coord im2col_coord(const Gather& gather, int32_t first_row, int32_t end_row,
                               int32_t first_element) const {
    const bool is_empty = taps() == 0;
    const Pixel pixel = place(gather, is_empty ? end_row : first_row);
    const PatchElement element = gather.patch_element(first_element);
    Coord coord{{element.channel, 0, 0, 0, pixel.image}};
    from_the_last_axis([&](auto along, int axis) {
      constexpr int32_t kLeast = decltype(along)::least_shift();
      const int32_t reach = own_[axis] + along.kOrigin + element.tap[axis] * along.kTapStep;
      coord.at[kSpatialAxes - axis] = pixel.position[axis] + kLeast;
      coord.shifts[kSpatialAxes - 1 - axis] = is_empty ? 0 : reach / along.kDivisor - kLeast;
    });
    return coord;
  }

 private:
  static FB_INLINE int32_t positions(const GatherAxis& axis) {
    return ceil_div<uint32_t>(axis.positions, axis.divisor);
  }

  static FB_INLINE int32_t steps_of_tap(const Gather& gather) {
    return static_cast<uint32_t>(gather.channels) / Config::kTileK;
  }

  // Returns a row's image, and its position among those of its phase. Config::pin has given each
  // axis the inverse of their count.
  static FB_INLINE Pixel place(Gather gather, int32_t row) {
    for (GatherAxis& axis : gather.axes) axis.positions = positions(axis);
    return gather.pixel(row);
  }

  int32_t own_[kSpatialAxes], first_tap_[kSpatialAxes], tap_[kSpatialAxes], step_in_tap_ = 0;
};

// Lists the steps of a tile along all of K, for whatever loads them in order.
template <class Config, bool kPhased = Config::kPhased>
struct LoadedSteps {
  FB_INLINE explicit LoadedSteps(int32_t) {}
  FB_INLINE int32_t take(const Gather&, int32_t step) { return step; }
};

template <class Config>
struct LoadedSteps<Config, true> : Phases<Config> {
  using Phases<Config>::Phases;
  FB_INLINE int32_t take(const Gather& gather, int32_t) { return this->take_step(gather); }
};

}  // namespace fewbits::gemm
