// This gathers a convolution's patches (im2col) for the tuned kernels. They are copied a window at
// a time, so no more of them exist than fit in L2.
#pragma once

#include <optional>
#include <vector>

#include "gemm/cpu/source.h"

namespace fewbits::gemm::cpu {

// Returns the offset in bytes of the furthest source pixel that a pixel's patch reads.
int64_t last_tap_of(const Gather& gather, int32_t index);

// A PatchWalk finds the columns [first, first + count) of each pixel's patch. Elements must be
// whole bytes.
class PatchWalk {
 public:
  // A run is a range of columns that is contiguous in the source too. Its fields count bytes.
  struct Run {
    int64_t from;  // It counts from the source element whose coordinates are position * step.
    int32_t to, length;
  };

  void aim(const Gather& gather, int element_bytes, int32_t first, int count);
  int columns() const { return columns_; }

  // Goes through `count` pixels from `first`, numbering them from 0. For each run of their patches
  // it calls found(i, pixels, offset, step, run): the run of pixel i + j, for j under `pixels`, is
  // at offset + j * step in the source. An offset of kPadding stands for padding, and has one
  // pixel. Runs go across taps where they can.
  template <class Found>
  FB_INLINE void for_each_run(int32_t first, int count, const Found& found) const {
    constexpr int kLast = kSpatialAxes - 1;
    Pixel pixel = gather_->pixel(first);
    for (int i = 0, pixels; i < count; i += pixels) {
      int64_t corner = pixel.image * (gather_->image_stride >> 3);
      bool is_inside = true;
      for (int axis = 0; axis < kSpatialAxes; ++axis) {
        const int32_t position = pixel.position[axis];
        is_inside &= position >= inside_[axis].first && position < inside_[axis].second;
        corner += position * steps_[axis];
      }
      pixels = 1;
      if (is_inside) {
        pixels = static_cast<int>(
            lesser<int64_t>(count - i, inside_[kLast].second - pixel.position[kLast]));
        for (const Run run : joined_) found(i, pixels, corner + run.from, steps_[kLast], run);
      } else {
        walk_border(pixel, [&](int64_t offset, Run run) { found(i, 1, offset, 0, run); });
      }
      pixel.position[kLast] += pixels - 1;
      int axis = kLast;
      for (; axis >= 0 && ++pixel.position[axis] == gather_->axes[axis].positions; --axis) {
        pixel.position[axis] = 0;
      }
      pixel.image += axis < 0;
    }
  }

 private:
  template <class Found>
  FB_INLINE void walk_border(const Pixel& pixel, const Found& found) const {
    // A run is held back for as long as the next ones continue it.
    int64_t held_offset = kPadding, row_start = kPadding;
    Run held{};
    const GatherAxis last = gather_->axes[kSpatialAxes - 1];
    for (size_t tap = 0; tap < runs_.size(); ++tap) {
      const PatchElement& element = taps_[tap];
      const int32_t along = element.tap[kSpatialAxes - 1];
      if (tap == 0 || along == 0) row_start = row_start_of(pixel, element);
      const int32_t at = last.coordinate(pixel.position[kSpatialAxes - 1], along);
      const int64_t offset =
          at < 0 || row_start == kPadding
              ? kPadding
              : (row_start + at * last.stride + int64_t{element.channel} * bits_) >> 3;
      const int64_t next = held_offset == kPadding ? kPadding : held_offset + held.length;
      if (offset == next) {
        held.length += runs_[tap].length;
        continue;
      }
      if (held.length > 0) found(held_offset, held);
      held_offset = offset, held = runs_[tap];
    }
    found(held_offset, held);
  }

  // Returns the bit at which the tap's row of the source starts, or kPadding.
  FB_INLINE int64_t row_start_of(const Pixel& pixel, const PatchElement& element) const {
    int64_t bit = pixel.image * gather_->image_stride;
    FB_UNROLL
    for (int axis = 0; axis < kSpatialAxes - 1; ++axis) {
      const int32_t at = gather_->axes[axis].coordinate(pixel.position[axis], element.tap[axis]);
      if (at < 0) return kPadding;
      bit += at * gather_->axes[axis].stride;
    }
    return bit;
  }

  const Gather* gather_ = nullptr;
  int bits_ = 0, columns_ = 0;
  int64_t steps_[kSpatialAxes] = {};
  // On each axis, this is the range of positions at which no tap falls in the padding.
  std::pair<int64_t, int64_t> inside_[kSpatialAxes];
  std::vector<PatchElement> taps_;
  std::vector<Run> runs_, joined_;
};

class Patches : public Source {
 public:
  // Returns the reason why the tuned kernels cannot gather for this problem, or null if they can.
  static const char* obstacle(const Problem& problem, Arithmetic arithmetic);

  Patches(const Kernels& kernels, const Operand& operand, const Gather& gather);

  void floats(const Window& window, Rows<float> out) const override;
  void integers(const Window& window, IntegerForm form, Rows<int32_t> out) const override;
  Rows<const int32_t> in_place(const Window&, Arithmetic, IntegerForm) const override { return {}; }
  PrefetchRange upcoming(const Window& window) const override;

 private:
  // Returns the window with pixels as its rows.
  Window by_pixel(const Window& window) const;
  const PatchWalk& walk_of(const Window& pixels) const;
  // Copies the elements as they are stored. Padding becomes the zero point, or else zero bytes.
  void copy(const PatchWalk& walk, const Window& pixels, Rows<uint8_t> out) const;
  // Copies the elements straight into words of four bytes.
  void copy_words(const PatchWalk& walk, const Window& pixels, IntegerForm form,
                  Rows<int32_t> out) const;
  // Calls found(i, pixels, source's rows, run) and padded(i, zero point, run).
  template <class Found, class Padded>
  void for_each_run(const PatchWalk& walk, const Window& pixels, Found found, Padded padded) const;
  void decode(const PatchWalk& walk, const Window& pixels, Rows<float> out) const;

  const Gather& gather_;
  const int element_bytes_;
  // It is set where every window is likely to have whole patches.
  std::optional<PatchWalk> whole_walk_;
};

}  // namespace fewbits::gemm::cpu
