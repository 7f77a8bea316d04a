// A StridedLayout is a layout together with its strides. It checks every sum, and only the host
// uses it.
#pragma once

#include "layout/coord.h"

namespace fewbits::layout {

class StridedLayout {
 public:
  // `strides` is as offset_of takes it, so a matrix has one.
  StridedLayout(Layout kind, const Coord& strides);

  // Returns the layout with the least strides for that extent. An interleaved axis is rounded up to
  // whole groups.
  static StridedLayout packed(Layout kind, const Coord& extent);

  Layout kind() const { return kind_; }
  const Coord& strides() const { return strides_; }

  int64_t offset(const Coord& coord) const;

  // Returns how many elements to allocate. It refuses an extent whose elements would overlap.
  int64_t capacity(const Coord& extent) const;

  // Returns one past the last element's offset, which is the capacity less the padding at the end.
  int64_t reach(const Coord& extent) const;

 private:
  Layout kind_;
  Coord strides_;
};

}  // namespace fewbits::layout
