// Finds the blocks that a range of elements touches.
#pragma once

#include <algorithm>

#include "quant/cpu/stages.h"

namespace fewbits::quant::cpu {

inline constexpr int kLongestSegment = 1 << 20;

// A segment is a run along the last axis, so its blocks are consecutive. The first block has `head`
// of its elements, the later ones have `length`, and the last has what is left.
struct Segment {
  int offset;
  int count;
  int64_t first_block;
  int head;
  int length;

  int blocks() const { return 1 + ceil_div(count - head, length); }
};

template <class Visit>
void for_each_segment(const Blocking& blocking, int64_t first, int count, Visit visit) {
  const int64_t* block = blocking.block;
  int64_t row = first / blocking.sizes[2], column = first % blocking.sizes[2];
  for (int offset = 0; offset < count; ++row, column = 0) {
    const int64_t plane = row / blocking.sizes[1], row_in_plane = row % blocking.sizes[1];
    const int64_t block_row = plane / block[0] * blocking.grid[1] + row_in_plane / block[1];
    const int64_t taken = std::min<int64_t>(count - offset, blocking.sizes[2] - column);
    visit(Segment{offset, int(taken), block_row * blocking.grid[2] + column / block[2],
                  int(std::min(taken, block[2] - column % block[2])),
                  int(std::min<int64_t>(block[2], kLongestSegment))});
    offset += int(taken);
  }
}

inline Values values_from(FloatType type, const void* tensor, int64_t index) {
  return {static_cast<char*>(const_cast<void*>(tensor)) + index * bytes_of(type), type};
}

}  // namespace fewbits::quant::cpu
