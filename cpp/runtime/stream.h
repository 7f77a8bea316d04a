// A launcher sends its GPU work to a stream. Nothing here synchronises, so all of it can be
// captured in a CUDA graph.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/kernel.h"
#include "runtime/tensor_map.h"

namespace fewbits::runtime {

class Stream {
 public:
  virtual ~Stream() = default;

  virtual const Gpu& gpu() const = 0;

  // Launches the one extern "C" kernel of `source`, compiled at its first use.
  virtual void launch(const std::string& source, const LaunchShape& shape, void** arguments) = 0;

  // Returns memory for the work that this call queues. It is aligned to 256 bytes, and not cleared.
  virtual void* scratch(int64_t bytes) = 0;

  // Says whether the next launch will use a kernel that it has kept, and so not read its source.
  virtual bool knows_next_kernel() const { return false; }

  virtual void zero(void* data, int64_t bytes) = 0;

  virtual void encode(const TensorMapShape& shape, void* data, TensorMap& map) {
    runtime::encode(shape, data, map);
  }
};

}  // namespace fewbits::runtime
