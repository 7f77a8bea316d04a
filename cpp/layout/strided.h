// A layout together with its strides, with every sum checked. Host only.
#pragma once

#include "layout/coord.h"

namespace fewbits::layout {

class StridedLayout {
 public:
  // `strides` as offset_of takes them: one for a matrix.
  StridedLayout(Layout kind, const Coord& strides);

  // The least strides for that extent. An interleaved axis is rounded up to whole groups.
  static StridedLayout packed(Layout kind, const Coord& extent);

  Layout kind() const { return kind_; }
  const Coord& strides() const { return strides_; }

  int64_t offset(const Coord& coord) const;

  // The elements to allocate. Refuses an extent whose elements would overlap.
  int64_t capacity(const Coord& extent) const;

  // One past the last element's offset: capacity, less the padding at the end.
  int64_t reach(const Coord& extent) const;

 private:
  Layout kind_;
  Coord strides_;
};

}  // namespace fewbits::layout
