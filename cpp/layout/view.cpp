#include "layout/view.h"

#include <cstring>

namespace fewbits::layout {

int64_t bytes_reached(Dtype type, const StridedLayout& layout, const Coord& extent) {
  require(type != Dtype::kInvalid, "dtype.invalid is no element type");
  const int64_t bits = checked_product(layout.reach(extent), bits_of(type));
  return bits / 8 + (bits % 8 != 0);
}

TensorView::TensorView(const TensorRef& ref, const Coord& extent) : ref_(ref), extent_(extent) {
  const int64_t needed = bytes_reached(ref.type, ref.layout, extent);
  require(ref.bytes >= needed, "the buffer holds ", ref.bytes, " bytes, but extent ", extent,
          " needs ", needed);
}

int64_t TensorView::first_bit(const Coord& coord, int part) const {
  const int64_t offset = offset_of(layout().kind(), layout().strides().begin(), coord.begin());
  return offset * bits_of(type()) + part * bits_of(part_of(type()));
}

// Widths are powers of two, so a part either fills whole bytes or lies inside one.
uint64_t TensorView::load(const Coord& coord, int part) const {
  const int64_t bit = first_bit(coord, part);
  const int width = bits_of(part_of(type()));
  if (width < 8) return ref_.data[bit / 8] >> bit % 8 & ((1 << width) - 1);
  uint64_t bits = 0;
  std::memcpy(&bits, ref_.data + bit / 8, width / 8);
  return bits;
}

void TensorView::store(const Coord& coord, uint64_t bits, int part) const {
  const int64_t bit = first_bit(coord, part);
  const int width = bits_of(part_of(type()));
  uint8_t* byte = ref_.data + bit / 8;
  if (width < 8) {
    *byte = (*byte & ~(((1 << width) - 1) << bit % 8)) | bits << bit % 8;
  } else {
    std::memcpy(byte, &bits, width / 8);
  }
}

}  // namespace fewbits::layout
