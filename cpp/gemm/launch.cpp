#include "gemm/launch.h"

#include "runtime/errors.h"

namespace fewbits::gemm {
namespace {

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

void encode(const TensorMapShape& shape, const Buffers& buffers, TensorMap& map) {
  const size_t rank = shape.sizes.size();
  require(
      rank >= 1 && rank <= 5 && shape.box.size() == rank && shape.byte_strides.size() == rank - 1,
      "a tensor map's axes do not agree");
  require(shape.walk.empty() || shape.walk.size() + 2 == rank,
          "a tensor map's walk has other axes");
  const Buffer& buffer = buffers[shape.operand].values;
  unsigned __int128 bytes = shape.sizes[0];
  bytes *= shape.element_bytes;
  for (size_t axis = 1; axis < rank; ++axis) {
    bytes += static_cast<unsigned __int128>(shape.sizes[axis] - 1) * shape.byte_strides[axis - 1];
  }
  require(bytes <= static_cast<uint64_t>(buffer.bytes), kBufferNames[shape.operand].values,
          " is smaller than its tensor map");
  // These are the driver's numbers for unsigned types, swizzles and fetches of 256 bytes into L2.
  const int type = shape.element_bytes / 2, swizzle = lesser(shape.swizzle_bytes / 32, 3);
  constexpr int kWideFetches = 3;
  uint32_t steps[5] = {1, 1, 1, 1, 1};
  int lower[3], upper[3];
  for (size_t axis = 0; axis < shape.walk.size(); ++axis) {
    lower[axis] = shape.walk[axis][0], upper[axis] = shape.walk[axis][1];
    steps[axis + 1] = shape.walk[axis][2];
  }
  const uint64_t *sizes = shape.sizes.data(), *strides = shape.byte_strides.data();
  const runtime::Driver& driver = runtime::driver();
  const int result =
      shape.walk.empty()
          ? driver.cuTensorMapEncodeTiled(&map, type, rank, buffer.data, sizes, strides,
                                          shape.box.data(), steps, /*interleave=*/0, swizzle,
                                          kWideFetches, /*fill=*/0)
          : driver.cuTensorMapEncodeIm2col(&map, type, rank, buffer.data, sizes, strides, lower,
                                           upper, shape.box[0], shape.box[1], steps,
                                           /*interleave=*/0, swizzle, kWideFetches, /*fill=*/0);
  runtime::check_cuda(result, "describing a matrix to TMA");
}

}  // namespace

void launch(const GpuLaunch& kernel, Problem& problem, const Buffers& buffers, void* workspace,
            runtime::Stream& stream) {
  constexpr size_t kMostMaps = 3;
  require(kernel.maps.size() <= kMostMaps, "a GEMM kernel takes three tensor maps at most");
  TensorMap maps[kMostMaps] = {};
  for (size_t index = 0; index < kernel.maps.size(); ++index) {
    encode(kernel.maps[index], buffers, maps[index]);
  }
  void* arguments[] = {&problem, &workspace, &maps[0], &maps[1], &maps[2]};
  stream.launch(kernel.source, kernel.shape, arguments);
}

}  // namespace fewbits::gemm
