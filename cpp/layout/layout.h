// A layout says where each element of a matrix or tensor lies. Offsets and strides count elements,
// not bytes.
#pragma once

#include "numeric/prelude.h"

namespace fewbits::layout {

enum class Layout : int32_t {
  kColumnMajor,
  kRowMajor,
  kColumnMajorInterleaved2,
  kRowMajorInterleaved2,
  kColumnMajorInterleaved32,
  kRowMajorInterleaved32,
  kColumnMajorInterleaved64,
  kRowMajorInterleaved64,
  kTensorNHWC,
  kTensorNDHWC,
  kTensorNCHW,
  kTensorNGHWC,
  kTensorNC32HW32,
  kTensorNC64HW64,
  kTensorC32RSK32,
  kTensorC64RSK64,
};

inline constexpr int kMaxRank = 5;

// Every layout is an order of the axes, one of which may be interleaved: `interleave` neighbours
// along it lie side by side, inside all else, and such groups take its place in the order.
// Axes are numbered as in a coordinate: (row, column), (n, h, w, c) or (n, d, h, w, c).
struct AxisOrder {
  int rank;
  int axes[kMaxRank];  // The innermost axis comes first.
  int interleaved_axis;
  int interleave;
};

// clang-format off
FB_INLINE constexpr AxisOrder axis_order(Layout layout) {
  switch (layout) {
    case Layout::kColumnMajor:              return {2, {0, 1}, 1, 1};
    case Layout::kRowMajor:                 return {2, {1, 0}, 0, 1};
    case Layout::kColumnMajorInterleaved2:  return {2, {0, 1}, 1, 2};
    case Layout::kRowMajorInterleaved2:     return {2, {1, 0}, 0, 2};
    case Layout::kColumnMajorInterleaved32: return {2, {0, 1}, 1, 32};
    case Layout::kRowMajorInterleaved32:    return {2, {1, 0}, 0, 32};
    case Layout::kColumnMajorInterleaved64: return {2, {0, 1}, 1, 64};
    case Layout::kRowMajorInterleaved64:    return {2, {1, 0}, 0, 64};
    case Layout::kTensorNHWC:               return {4, {3, 2, 1, 0}, 3, 1};
    case Layout::kTensorNCHW:               return {4, {2, 1, 3, 0}, 3, 1};
    case Layout::kTensorNC32HW32:           return {4, {2, 1, 3, 0}, 3, 32};
    case Layout::kTensorNC64HW64:           return {4, {2, 1, 3, 0}, 3, 64};
    case Layout::kTensorC32RSK32:           return {4, {0, 2, 1, 3}, 3, 32};
    case Layout::kTensorC64RSK64:           return {4, {0, 2, 1, 3}, 3, 64};
    default:                                return {5, {4, 3, 2, 1, 0}, 4, 1};  // NDHWC, NGHWC
  }
}
// clang-format on

FB_INLINE constexpr int rank_of(Layout layout) { return axis_order(layout).rank; }
FB_INLINE constexpr int interleave_of(Layout layout) { return axis_order(layout).interleave; }
FB_INLINE constexpr bool is_matrix(Layout layout) { return rank_of(layout) == 2; }

// `strides` has one entry for each axis but the innermost, in the order of AxisOrder::axes.
FB_INLINE constexpr int64_t offset_of(Layout layout, const int64_t* strides, const int64_t* coord) {
  const AxisOrder order = axis_order(layout);
  int64_t offset = coord[order.interleaved_axis] % order.interleave;
  for (int place = 0; place < order.rank; ++place) {
    const int axis = order.axes[place];
    const int64_t index =
        axis == order.interleaved_axis ? coord[axis] / order.interleave : coord[axis];
    offset += index * (place == 0 ? order.interleave : strides[place - 1]);
  }
  return offset;
}

}  // namespace fewbits::layout
