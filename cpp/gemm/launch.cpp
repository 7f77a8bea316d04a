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

std::vector<uint8_t> extras_of(const OwnedProblem& problem) {
  std::vector<uint8_t> bytes;
  const auto append = [&](const auto& array) {
    const auto* first = reinterpret_cast<const uint8_t*>(array.data());
    bytes.insert(bytes.end(), first, first + array.size() * sizeof array[0]);
  };
  append(problem.own_inputs), append(problem.own_results), append(problem.own_siblings);
  return bytes;
}

void launch(const GpuLaunch& kernel, OwnedProblem& problem, const Buffers* buffers, void* workspace,
            runtime::Stream& stream) {
  const int products = greater(problem.sibling_count, 1);
  require(products <= kMostResults && int(kernel.maps.size()) <= 1 + 2 * products,
          "a GEMM kernel has too many tensor maps");
  TensorMap maps[1 + 2 * kMostResults];
  for (size_t index = 0; index < kernel.maps.size(); ++index) {
    const TensorMapShape& shape = kernel.maps[index];
    require(shape.sibling >= 0 && shape.sibling < products, "a tensor map is of no sibling");
    encode(shape, buffers[shape.sibling], maps[index]);
  }
  std::vector<uint8_t> extras = extras_of(problem);
  void *arguments[6] = {static_cast<Problem*>(&problem), &workspace}, **next = arguments + 2;
  if (!extras.empty()) *next++ = extras.data();
  for (const int first : {0, 1, 1 + products}) *next++ = &maps[first];
  stream.launch(kernel.source, kernel.shape, arguments);
}

}  // namespace fewbits::gemm
