// A view shows host memory as a matrix or tensor of any element type and layout. It cannot be made
// over too little memory, so no coordinate inside its extent leads out of bounds.
#pragma once

#include "layout/dtype.h"
#include "layout/strided.h"

namespace fewbits::layout {

// A ref owns nothing, and has no extent.
struct TensorRef {
  uint8_t* data;
  int64_t bytes;
  Dtype type;
  StridedLayout layout;
};

// Returns how many bytes a view of that extent needs.
int64_t bytes_reached(Dtype type, const StridedLayout& layout, const Coord& extent);

class TensorView {
 public:
  TensorView(const TensorRef& ref, const Coord& extent);

  Dtype type() const { return ref_.type; }
  const StridedLayout& layout() const { return ref_.layout; }
  const Coord& extent() const { return extent_; }

  // These access the bits of an element's real (0) or imaginary (1) part. `coord` must lie inside
  // the extent.
  uint64_t load(const Coord& coord, int part = 0) const;
  void store(const Coord& coord, uint64_t bits, int part = 0) const;

 private:
  int64_t first_bit(const Coord& coord, int part) const;

  TensorRef ref_;
  Coord extent_;
};

}  // namespace fewbits::layout
