// Describes tensors to TMA.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace fewbits::runtime {

// Its axes run from the innermost outwards.
struct TensorMapShape {
  int element_bytes;
  std::vector<uint64_t> sizes;
  std::vector<uint64_t> byte_strides;  // The first axis has none.
  std::vector<uint32_t> box;
  int swizzle_bytes;  // This is 0, 32, 64 or 128.
  // An im2col map has three numbers for each of the width, height and depth: how far the first
  // filter starts from the first pixel, how far the last starts from the last pixel, and the step.
  // Its box is channels by pixels.
  std::vector<std::array<int, 3>> walk;
};

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

// Has the driver write the map.
void encode(const TensorMapShape& shape, void* data, TensorMap& map);

}  // namespace fewbits::runtime
