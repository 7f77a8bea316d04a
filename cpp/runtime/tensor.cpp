#include "runtime/tensor.h"

#include "runtime/errors.h"

namespace fewbits::runtime {

Tensor::Tensor(const dlpack::Tensor& borrowed)
    : data(static_cast<char*>(borrowed.data) + borrowed.byte_offset),
      device_type(borrowed.device_type),
      device_index(borrowed.device_index),
      type(borrowed.type),
      shape(borrowed.shape, borrowed.shape + borrowed.rank),
      strides(shape.size()) {
  if (device_type == dlpack::kCuda) device.cuda_index = device_index;
  int64_t row_major = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    strides[axis] = borrowed.strides ? borrowed.strides[axis] : row_major;
    row_major *= shape[axis];
  }
}

int64_t Tensor::elements() const {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

bool Tensor::is_dense() const {
  const int64_t count = elements();
  for (int64_t covered = 1; covered < count;) {
    int axis = rank() - 1;
    while (axis >= 0 && (shape[axis] == 1 || strides[axis] != covered)) --axis;
    if (axis < 0) return false;
    covered *= shape[axis];
  }
  return true;
}

void* Tensor::buffer(const char* name, Device expected, int64_t bytes, int alignment) const {
  if (!(device == expected)) {
    throw ValueError(concat(name, " is on ", device.name(), ", not on ", expected.name()));
  }
  require(is_dense(), name, " has gaps or overlaps in memory");
  const int64_t held = elements() * element_bytes();
  require(held >= bytes, name, " holds ", held, " bytes, but ", bytes, " are needed");
  require(bytes == 0 || reinterpret_cast<uintptr_t>(data) % alignment == 0, name,
          " is not aligned to ", alignment, " bytes");
  return data;
}

}  // namespace fewbits::runtime
