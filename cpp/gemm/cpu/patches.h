// A convolution's gathered operand, for the tuned kernels. Patches are copied a window at a time,
// so no more of them exist than fit in the second cache.
#pragma once

#include <vector>

#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

// Where the columns [first, first + count) of each pixel's patch lie. Elements are whole bytes.
class PatchWalk {
 public:
  // Neighbouring columns that are neighbours in the source too. All is in bytes.
  struct Run {
    int64_t from;  // from the source element where a pixel's coordinates are position * step
    int32_t to, length;
  };

  void aim(const Gather& gather, int element_bytes, int32_t first, int count);

  // Calls visit(i, pixel) for each of `count` pixels.
  template <class Visit>
  void for_each_pixel(int32_t first, int count, const Visit& visit) const {
    Pixel pixel = gather_->pixel(first);
    for (int i = 0; i < count; ++i) {
      visit(i, pixel);
      int axis = kSpatialAxes - 1;
      for (; axis >= 0 && ++pixel.position[axis] == gather_->axes[axis].positions; --axis) {
        pixel.position[axis] = 0;
      }
      pixel.image += axis < 0;
    }
  }

  // Calls found(offset, run) for each run, in order, with kPadding as the offset of padding. With
  // `joins`, runs go across taps where they can; otherwise there is one for each tap.
  template <class Found>
  FB_INLINE void for_each_run(const Pixel& pixel, bool joins, const Found& found) const {
    int64_t corner = pixel.image * (gather_->image_stride >> 3);
    bool is_inside = true;
    FB_UNROLL
    for (int axis = 0; axis < kSpatialAxes; ++axis) {
      const int32_t position = pixel.position[axis];
      is_inside &= position >= inside_[axis].first && position < inside_[axis].second;
      corner += position * steps_[axis];
    }
    if (is_inside) {
      for (const Run& run : joins ? joined_ : runs_) found(corner + run.from, run);
      return;
    }
    for (size_t tap = 0; tap < runs_.size(); ++tap) {
      const int64_t bit = gather_->offset(pixel, taps_[tap], bits_);
      found(bit == kPadding ? kPadding : bit >> 3, runs_[tap]);
    }
  }

 private:
  const Gather* gather_ = nullptr;
  int bits_ = 0;
  int64_t steps_[kSpatialAxes] = {};
  // On each axis, the positions at which every tap meets the source.
  std::pair<int64_t, int64_t> inside_[kSpatialAxes];
  std::vector<PatchElement> taps_;
  std::vector<Run> runs_, joined_;
};

class Patches : public Source {
 public:
  // Why the tuned kernels cannot gather for this problem, or null.
  static const char* obstacle(const Problem& problem, Arithmetic arithmetic);

  Patches(const Kernels& kernels, const Operand& operand, const Gather& gather);

  void floats(const Window& window, Rows<float> out) const override;
  void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const override;
  Rows<const int32_t> in_place(const Window&, Arithmetic, IntegerForm) const override { return {}; }
  Upcoming upcoming(const Window&) const override { return {}; }

 private:
  // The window with pixels as its rows, and the walk over its columns.
  Window by_pixel(const Window& window) const;
  const PatchWalk& walk_of(const Window& pixels) const;
  // The elements as they are stored. Padding is the zero point, or else zero bytes.
  void copy(const PatchWalk& walk, const Window& pixels, Rows<uint8_t> out) const;
  void decode(const PatchWalk& walk, const Window& pixels, Rows<float> out) const;

  const Gather& gather_;
  const int element_bytes_;
};

}  // namespace fewbits::gemm::cpu
