// A convolution is a GEMM with one gathered operand: a matrix of pixels by patch elements that is
// never in memory. Its source has the axes (image, depth, height, width, channel), and channels lie
// side by side. A 1-D or 2-D convolution leaves the first spatial axes at 1.
//
//   pixel index:  (image, position on each axis)     patch index:  (tap on each axis, channel)
//
// Both count with the last part fastest. Groups are the GEMM's last batch axis.
//
//            gathered      source   positions   step     tap_step    origin   divisor
//   fprop    A = (M, K)    x        y's         stride   dilation    -pad     1
//   dgrad    A = (M, K)    dy       x's         1        -dilation   pad      stride
//   wgrad    B = (N, K)    x        y's         stride   dilation    -pad     1
//
// A mirrored filter negates tap_step, and moves the origin to where its last tap was.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::gemm {

inline constexpr int kSpatialAxes = 3;
inline constexpr int64_t kPadding = -1;

// Returns the reciprocal that Gather::take_digit multiplies by. A GPU takes some 150 cycles to
// divide by a number that is not a constant.
FB_INLINE constexpr uint32_t inverse_of(int32_t base) { return base > 0 ? ~0u / base : 0; }

struct GatherAxis {
  int32_t positions, taps;
  int32_t step, tap_step, origin, divisor;
  int32_t extent;  // This is the source's size along the axis.
  int64_t stride;  // This is the source's stride, in bits.
  uint32_t inverse_of_positions;

  // Returns the source's coordinate, or a negative number for padding.
  FB_INLINE int32_t coordinate(int32_t position, int32_t tap) const {
    int32_t at = position * step + tap * tap_step + origin;
    if (divisor != 1) at = at % divisor == 0 ? at / divisor : -1;
    return at < extent ? at : -1;
  }
};

struct Pixel {
  int32_t image, position[kSpatialAxes];
};

struct PatchElement {
  int32_t tap[kSpatialAxes], channel;
};

// This says which operand is gathered. A's rows are pixels, and B's rows are patch elements. The
// kernel that stages such a B has it as its A.
enum class Gathered : int32_t { kNone, kA, kB, kStagedB };

struct Gather {
  Gathered operand;
  int32_t channels;  // One group has this many channels.
  uint32_t inverse_of_channels;
  int64_t image_stride;  // in bits
  GatherAxis axes[kSpatialAxes];

  FB_INLINE Pixel pixel(int32_t index) const {
    Pixel found{};
    FB_UNROLL
    for (int axis = kSpatialAxes - 1; axis >= 0; --axis) {
      found.position[axis] =
          take_digit(index, axes[axis].positions, axes[axis].inverse_of_positions);
    }
    found.image = index;
    return found;
  }

  FB_INLINE PatchElement patch_element(int32_t index) const {
    PatchElement found{};
    found.channel = take_digit(index, channels, inverse_of_channels);
    FB_UNROLL
    for (int axis = kSpatialAxes - 1; axis >= 0; --axis) {
      found.tap[axis] = take_digit(index, axes[axis].taps);
    }
    return found;
  }

  // Returns the offset in bits from the group's first element, or kPadding. `bits` is the width of
  // an element.
  FB_INLINE int64_t offset(const Pixel& pixel, const PatchElement& element, int bits) const {
    int64_t bit = pixel.image * image_stride + int64_t{element.channel} * bits;
    bool is_inside = true;
    FB_UNROLL
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      const int32_t at = axes[axis].coordinate(pixel.position[axis], element.tap[axis]);
      is_inside &= at >= 0;
      bit += at * axes[axis].stride;
    }
    return is_inside ? bit : kPadding;
  }

  // Returns that offset for the gathered operand's element (row, k).
  FB_INLINE int64_t offset(int32_t row, int32_t k, int bits) const {
    const bool is_a = operand == Gathered::kA;
    return offset(pixel(is_a ? row : k), patch_element(is_a ? k : row), bits);
  }

  static FB_INLINE int32_t take_digit(int32_t& number, int32_t base) {
    if (base == 1) return 0;
    const int32_t rest = static_cast<uint32_t>(number) / static_cast<uint32_t>(base);
    const int32_t digit = number - rest * base;
    number = rest;
    return digit;
  }

  // For numbers under 2^31, the estimate is at most 1 too small.
  static FB_INLINE int32_t take_digit(int32_t& number, int32_t base, uint32_t inverse) {
    const int32_t estimate = uint64_t{static_cast<uint32_t>(number)} * inverse >> 32;
    const int32_t rest = base == 1 ? number : estimate + (number - estimate * base >= base);
    const int32_t digit = number - rest * base;
    number = rest;
    return digit;
  }
};

}  // namespace fewbits::gemm
