#include "gemm/launch.h"

#include <algorithm>
#include <cstring>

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

void List::add(const GpuLaunch& kernel, bool is_last, const OwnedProblem& problem,
               const Buffers& buffers, runtime::Stream& stream) {
  require(kernel.maps.size() == 0 || kernel.maps.size() == 2, "a list has maps of A and B only");
  auto batch = std::find_if(batches_.begin(), batches_.end(), [&](const Batch& each) {
    return int(each.shape.grid[1]) < each.layout.capacity && each.kernel.source == kernel.source;
  });
  if (batch == batches_.end()) {
    const ListLayout layout(problem, !kernel.maps.empty());
    batches_.push_back({kernel, is_last, problem, layout, kernel.shape,
                        std::vector<uint8_t>(layout.capacity * layout.entry_bytes)});
    batch = batches_.end() - 1;
    batch->shape.grid[1] = 0;
  }
  batch->shape.grid[0] = greater(batch->shape.grid[0], kernel.shape.grid[0]);
  uint8_t* next = batch->entries.data() + batch->shape.grid[1]++ * batch->layout.entry_bytes;
  const auto append = [&](const auto& field) {
    std::memcpy(next, &field, sizeof field);
    next += round_up(sizeof field, 8);
  };
  for (const OperandMap& given : kernel.maps) {
    runtime::TensorMap map;
    encode(given, buffers, stream, map);
    append(map);
  }
  for_each_own(batch->first, problem, append);
}

void List::launch(runtime::Stream& stream) {
  for (const bool is_last : {false, true}) {
    for (Batch& batch : batches_) {
      if (batch.is_last != is_last) continue;
      std::vector<uint8_t> extras = extras_of(batch.first);
      void *workspace = nullptr, *arguments[4] = {static_cast<Problem*>(&batch.first), &workspace};
      arguments[2] = extras.data(), arguments[extras.empty() ? 2 : 3] = batch.entries.data();
      stream.launch(batch.kernel.source, batch.shape, arguments);
    }
  }
}

}  // namespace fewbits::gemm
