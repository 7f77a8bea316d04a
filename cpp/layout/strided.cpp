#include "layout/strided.h"

#include "layout/names.h"

namespace fewbits::layout {
namespace {

template <class Error = ValueError>
void require_entries(Layout kind, const char* name, const Coord& coord, int rank) {
  require(coord.rank() == rank, name_of(kind), ": ", name, " is ", coord, "; it must have ", rank,
          rank == 1 ? " entry" : " entries");
  for (int64_t value : coord) {
    require<Error>(value >= 0, name_of(kind), ": ", name, " is ", coord,
                   "; no entry may be negative");
  }
}

// Returns how many strides long the axis at `place` of the order is.
int64_t steps(const AxisOrder& order, const Coord& extent, int place) {
  const int axis = order.axes[place];
  const int group = axis == order.interleaved_axis ? order.interleave : 1;
  return extent[axis] / group + (extent[axis] % group != 0);
}

}  // namespace

StridedLayout::StridedLayout(Layout kind, const Coord& strides) : kind_(kind), strides_(strides) {
  require_entries(kind, "stride", strides, rank_of(kind) - 1);
}

StridedLayout StridedLayout::packed(Layout kind, const Coord& extent) {
  const AxisOrder order = axis_order(kind);
  require_entries(kind, "extent", extent, order.rank);
  Coord strides;
  int64_t stride = order.interleave;
  for (int place = 0; place < order.rank - 1; ++place) {
    stride = checked_product(stride, steps(order, extent, place));
    strides.push_back(stride);
  }
  return {kind, strides};
}

int64_t StridedLayout::offset(const Coord& coord) const {
  const AxisOrder order = axis_order(kind_);
  require_entries<IndexError>(kind_, "coord", coord, order.rank);
  // This repeats the sum of offset_of, only to learn whether that would overflow.
  int64_t total = coord[order.interleaved_axis] % order.interleave;
  for (int place = 0; place < order.rank; ++place) {
    const int axis = order.axes[place];
    const int64_t index = coord[axis] / (axis == order.interleaved_axis ? order.interleave : 1);
    const int64_t term = checked_product(index, place ? strides_[place - 1] : order.interleave);
    require(!__builtin_add_overflow(total, term, &total), name_of(kind_), ": the offset of ", coord,
            " does not fit in 64 bits");
  }
  return offset_of(kind_, strides_.begin(), coord.begin());
}

int64_t StridedLayout::capacity(const Coord& extent) const {
  const AxisOrder order = axis_order(kind_);
  require_entries(kind_, "extent", extent, order.rank);
  int64_t span = checked_product(order.interleave, steps(order, extent, 0));
  for (int place = 1; place < order.rank; ++place) {
    const int64_t stride = strides_[place - 1];
    require(stride >= span || extent.is_empty_extent(), name_of(kind_), ": a stride of ", stride,
            " makes the elements of extent ", extent, " overlap; it must be at least ", span);
    span = checked_product(stride, steps(order, extent, place));
  }
  return span;
}

int64_t StridedLayout::reach(const Coord& extent) const {
  if (capacity(extent) == 0 || extent.is_empty_extent()) return 0;
  Coord last = extent;
  for (int axis = 0; axis < last.rank(); ++axis) --last[axis];
  return offset(last) + 1;
}

}  // namespace fewbits::layout
