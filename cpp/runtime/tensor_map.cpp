#include "runtime/tensor_map.h"

#include <algorithm>

#include "runtime/driver.h"

namespace fewbits::runtime {

void encode(const TensorMapShape& shape, void* data, TensorMap& map) {
  const size_t rank = shape.sizes.size();
  // These are the driver's numbers for unsigned types, swizzles and fetches of 256 bytes into L2.
  const int type = shape.element_bytes / 2, swizzle = std::min(shape.swizzle_bytes / 32, 3);
  constexpr int kWideFetches = 3;
  uint32_t steps[5] = {1, 1, 1, 1, 1};
  int lower[3], upper[3];
  for (size_t axis = 0; axis < shape.walk.size(); ++axis) {
    lower[axis] = shape.walk[axis][0], upper[axis] = shape.walk[axis][1];
    steps[axis + 1] = shape.walk[axis][2];
  }
  const uint64_t *sizes = shape.sizes.data(), *strides = shape.byte_strides.data();
  const Driver& cuda = driver();
  const int result =
      shape.walk.empty()
          ? cuda.cuTensorMapEncodeTiled(&map, type, rank, data, sizes, strides, shape.box.data(),
                                        steps, /*interleave=*/0, swizzle, kWideFetches, /*fill=*/0)
          : cuda.cuTensorMapEncodeIm2col(&map, type, rank, data, sizes, strides, lower, upper,
                                         shape.box[0], shape.box[1], steps,
                                         /*interleave=*/0, swizzle, kWideFetches, /*fill=*/0);
  check_cuda(result, "describing a matrix to TMA");
}

}  // namespace fewbits::runtime
