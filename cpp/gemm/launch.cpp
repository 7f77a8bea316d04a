#include "gemm/launch.h"

#include "runtime/errors.h"

namespace fewbits::gemm {
namespace {

void encode(const OperandMap& given, const Buffers& buffers, runtime::Stream& stream,
            runtime::TensorMap& map) {
  const runtime::TensorMapShape& shape = given.shape;
  const size_t rank = shape.sizes.size();
  require(
      rank >= 1 && rank <= 5 && shape.box.size() == rank && shape.byte_strides.size() == rank - 1,
      "a tensor map's axes do not agree");
  require(shape.walk.empty() || shape.walk.size() + 2 == rank,
          "a tensor map's walk has other axes");
  const Buffer& buffer = buffers[given.operand].values;
  unsigned __int128 bytes = shape.sizes[0];
  bytes *= shape.element_bytes;
  for (size_t axis = 1; axis < rank; ++axis) {
    bytes += static_cast<unsigned __int128>(shape.sizes[axis] - 1) * shape.byte_strides[axis - 1];
  }
  require(bytes <= static_cast<uint64_t>(buffer.bytes), kBufferNames[given.operand].values,
          " is smaller than its tensor map");
  stream.encode(shape, buffer.data, map);
}

// Returns the problem's inputs, further results and siblings, end to end.
std::vector<uint8_t> extras_of(const OwnedProblem& problem) {
  std::vector<uint8_t> bytes;
  const auto append = [&](const auto& array) {
    const auto* first = reinterpret_cast<const uint8_t*>(array.data());
    bytes.insert(bytes.end(), first, first + array.size() * sizeof array[0]);
  };
  append(problem.own_inputs), append(problem.own_results), append(problem.own_siblings);
  return bytes;
}

// Blocks that start early go wherever there is room, and two on one SM then take twice as long. So
// each asks for enough shared memory to keep an SM from having more than its share of them.
runtime::LaunchShape spread(runtime::LaunchShape shape, const runtime::Gpu& gpu) {
  const int share = ceil_div(shape.grid[0], gpu.multiprocessors);
  shape.shared_bytes = greater<unsigned>(shape.shared_bytes, gpu.shared_bytes / (share + 1));
  return shape;
}

}  // namespace

void launch(const GpuLaunch& kernel, OwnedProblem& problem, const Buffers* buffers, void* workspace,
            bool follows_quantizing, runtime::Stream& stream) {
  const int products = greater(problem.sibling_count, 1);
  require(products <= kMostResults && int(kernel.maps.size()) <= 1 + 2 * products,
          "a GEMM kernel has too many tensor maps");
  runtime::TensorMap maps[1 + 2 * kMostResults];
  for (size_t index = 0; index < kernel.maps.size(); ++index) {
    const OperandMap& given = kernel.maps[index];
    require(given.sibling >= 0 && given.sibling < products, "a tensor map is of no sibling");
    encode(given, buffers[given.sibling], stream, maps[index]);
  }
  std::vector<uint8_t> extras = extras_of(problem);
  void *arguments[6] = {static_cast<Problem*>(&problem), &workspace}, **next = arguments + 2;
  if (!extras.empty()) *next++ = extras.data();
  for (const int first : {0, 1, 1 + products}) *next++ = &maps[first];
  const bool could_crowd = follows_quantizing && !kernel.maps.empty();
  stream.launch(kernel.source, could_crowd ? spread(kernel.shape, stream.gpu()) : kernel.shape,
                arguments);
}

}  // namespace fewbits::gemm
