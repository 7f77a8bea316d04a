// Loads a compiled GPU kernel for one device. It belongs to no context, so it runs in any.
#pragma once

#include <string>

#include "runtime/driver.h"

namespace fewbits::runtime {

struct LaunchShape {
  unsigned grid[3] = {1, 1, 1};
  unsigned threads = 1;
  unsigned shared_bytes = 0;
  unsigned cluster[3] = {1, 1, 1};
  // Lets the kernel start before the one ahead of it ends (sm_90 on). It must then execute
  // griddepcontrol.wait before it touches global memory.
  bool programmatic_launch = false;
};

// A kernel is never unloaded, since a CUDA graph may launch it long after the cache has let it go.
class Kernel {
 public:
  // `image` is a cubin, or PTX for the driver to compile.
  Kernel(const std::string& image, const std::string& name, int device_index);

  // The stream's context must be current. `arguments` points to each of its parameters.
  void launch(const LaunchShape& shape, void* stream, void** arguments) const;

 private:
  void* kernel_;
};

}  // namespace fewbits::runtime
