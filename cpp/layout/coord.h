// A Coord is a position, an extent or a list of strides, of any rank that a layout has. Only the
// host uses it.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <numeric>
#include <ostream>

#include "layout/layout.h"
#include "runtime/errors.h"

namespace fewbits::layout {

inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product), a, " x ", b, " does not fit in 64 bits");
  return product;
}

class Coord {
 public:
  Coord() = default;
  Coord(std::initializer_list<int64_t> values) {
    for (int64_t value : values) push_back(value);
  }

  void push_back(int64_t value) {
    require(rank_ < kMaxRank, "a coordinate has at most ", kMaxRank, " entries");
    values_[rank_++] = value;
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return values_; }
  const int64_t* end() const { return values_ + rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }

  int64_t at(int64_t axis) const {
    require<IndexError>(axis >= 0 && axis < rank_, "at: dim is ", axis, "; it must be from 0 to ",
                        rank_ - 1);
    return values_[axis];
  }

  bool is_empty_extent() const { return std::find(begin(), end(), 0) != end(); }

  int64_t product() const {
    return is_empty_extent() ? 0 : std::accumulate(begin(), end(), int64_t{1}, checked_product);
  }

  bool operator==(const Coord& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  int rank_ = 0;
  int64_t values_[kMaxRank] = {};
};

inline std::ostream& operator<<(std::ostream& text, const Coord& coord) {
  text << '(';
  for (int axis = 0; axis < coord.rank(); ++axis) text << (axis ? ", " : "") << coord[axis];
  return text << ')';
}

// Calls visit(coord) for each position inside `extent`, the last axis fastest.
template <class Visit>
void for_each_coord(const Coord& extent, Visit visit) {
  Coord coord = extent;
  for (int axis = 0; axis < extent.rank(); ++axis) coord[axis] = 0;
  for (int64_t left = extent.product(); left > 0; --left) {
    visit(static_cast<const Coord&>(coord));
    for (int axis = extent.rank() - 1; axis >= 0 && ++coord[axis] == extent[axis]; --axis)
      coord[axis] = 0;
  }
}

}  // namespace fewbits::layout
