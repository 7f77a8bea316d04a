// Takes the place of export/runtime.h, and hands an exported launcher's work to the test.
#pragma once

#include "export/shapes.h"

extern "C" {
void (*on_map)(const fewbits::exported::MapShape* shape, void* data, void* map);
int (*on_launch)(long kernel, const fewbits::exported::LaunchShape* shape, void** arguments);
}

namespace fewbits::exported {

// A kernel's handle is its index.
const void* kernel_0() { return reinterpret_cast<const void*>(0); }
const void* kernel_1() { return reinterpret_cast<const void*>(1); }
const void* kernel_2() { return reinterpret_cast<const void*>(2); }
const void* kernel_3() { return reinterpret_cast<const void*>(3); }

inline int encode_map(const MapShape& shape, void* data, Map& map) {
  return on_map(&shape, data, &map), 0;
}

inline int launch_kernel(const void* kernel, const LaunchShape& shape, void** arguments, void*) {
  return on_launch(reinterpret_cast<long>(kernel), &shape, arguments);
}

}  // namespace fewbits::exported
