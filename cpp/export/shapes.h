// Describes a launch and a TMA tensor map, for an exported kernel.
#pragma once

#include <cstdint>

namespace fewbits::exported {

inline constexpr int kInvalidValue = 1;  // This is cudaErrorInvalidValue.

struct LaunchShape {
  unsigned blocks, threads, shared_bytes, cluster;
  bool is_programmatic;  // If it is true, the kernel may start before the previous one ends.
};

// Its axes run from the innermost outwards, and the first has no stride.
struct MapShape {
  int element_bytes, swizzle_bytes, rank;
  bool is_im2col;
  uint64_t sizes[5] = {}, byte_strides[4] = {};
  uint32_t box[5] = {};
  // These say how an im2col map's filter walks along each axis.
  int lower[3] = {}, upper[3] = {}, steps[5] = {1, 1, 1, 1, 1};
};

struct alignas(64) Map {
  uint8_t opaque[128];
};

}  // namespace fewbits::exported
